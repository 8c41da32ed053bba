"""The images that a memory is made from, labelled by their files or by the model itself."""

import warnings
from collections.abc import Collection, Sequence

from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath
from orthokeep.vision import defaults
from orthokeep.vision.data import DataSet, NoLabelsError, Sample, class_names, photos_in, spread
from orthokeep.vision.learning.targets.new_classes import new_classes
from orthokeep.vision.learning.targets.pseudo_labels import pseudo_labelled
from orthokeep.vision.models.protocols import Predictor, Solvable, Steppable, names_every_object

_MOST_WITH_A_LESSON = 200  # old photos, each of which costs as much time and RAM as a new one


def read_old_images(adapter: Predictor, data: StrPath) -> tuple[list[Sample], bool]:
    """For `remember`: the images, and whether the labels are the model's own predictions."""
    if labelled := _labelled(adapter, data):
        # A detector whose class head is solved would stop finding a class that they do not show.
        solved = names_every_object(adapter) and adapter.traits.has_boxes
        needed = adapter.real_classes() if solved else []
        return _of_known_classes(adapter, labelled, data, needed), False
    samples = pseudo_labelled(
        adapter, spread(photos_in(data), defaults.MOST_SAMPLES), adapter.classes
    )
    if not class_names(samples):
        raise InputError(f"{data}: the model finds no object in these images")
    if absent := unprotected_classes(adapter, samples):
        warn(f"{data}: the model finds no {listing(absent)} here, so those are less protected")
    return samples, True


def read_old_photos(folder: StrPath | None) -> list[Sample]:
    """For `--old`. Any labels are not read."""
    photos = [] if folder is None else photos_in(folder)
    if len(photos) > _MOST_WITH_A_LESSON:
        warn(
            f"{folder}: using {_MOST_WITH_A_LESSON} of its {len(photos)} images, evenly spaced; "
            "`remember` takes more"
        )
    return spread(photos, _MOST_WITH_A_LESSON)


def _labelled(adapter: Predictor, data: StrPath) -> list[Sample]:
    """Empty if there are no labels. Folders are labels only if one is named for a known class."""
    try:
        dataset = DataSet(data)
    except NoLabelsError as error:
        if error.has_label_files:
            warn(f"taking the images as unlabelled: {error}")
        return []
    if dataset.has_boxes:
        return dataset.requiring(boxes=adapter.traits.has_boxes, classes=adapter.classes).training()
    samples = (
        []
        if adapter.traits.has_boxes
        else dataset.requiring(boxes=False, classes=adapter.classes).training()
    )
    return [] if set(adapter.classes).isdisjoint(class_names(samples)) else samples


def _of_known_classes(
    adapter: Predictor, everything: list[Sample], data: StrPath, needed: Collection[str]
) -> list[Sample]:
    known = set(adapter.classes)
    samples = [sample for sample in everything if known.issuperset(sample.names)]
    unknown = listing(new_classes(adapter.classes, class_names(everything), data))
    if not class_names(samples):
        raise InputError(
            f"{data}: no usable image shows any of the model's classes, {listing(adapter.classes)}"
            + (f"; it has {unknown}" if unknown else "")
        )
    if absent := set(needed).difference(class_names(samples)):
        raise InputError(
            f"{data}: no usable image shows {listing(sorted(absent))}, which the new memory would "
            "leave unprotected"
        )
    if len(samples) < len(everything):
        warnings.warn(
            f"{data}: skipped images with classes that the model lacks ({unknown}): "
            f"{len(everything) - len(samples)}",
            stacklevel=2,
        )
    return samples


def unprotected_classes(adapter: Predictor, samples: Sequence[Sample]) -> list[str]:
    """Those that a memory of these images would leave open to a lesson."""
    if isinstance(adapter, Solvable) and not adapter.names_every_object:
        return []
    safe = class_names(samples) + (
        adapter.fixed_classes() if isinstance(adapter, Steppable) else []
    )
    return [name for name in adapter.real_classes() if name not in safe]

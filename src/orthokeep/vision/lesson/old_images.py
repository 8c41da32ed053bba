"""The images that a memory is made from, labelled by their files or by the model itself."""

import warnings
from collections.abc import Collection

from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath
from orthokeep.progress import track
from orthokeep.vision.data import DataSet, NoLabelsError, Sample, class_names, root_of
from orthokeep.vision.data.formats import folders
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.classifier.classifier import Classifier
from orthokeep.vision.inference.detection import detect_sample
from orthokeep.vision.kinds import data_for
from orthokeep.vision.lesson.memory import MOST_SAMPLES, spread
from orthokeep.vision.lesson.new_images import new_classes
from orthokeep.vision.lesson.pseudo_labels import filled


def old_scene(
    model: Adapter, data: StrPath, needed: Collection[str] = ()
) -> tuple[list[Sample], bool]:
    """The images, and whether the labels are the model's own predictions.

    Labels, if there are any, must show the `needed` classes.
    """
    if labelled := _labelled(model, data):
        return _of_known_classes(model, labelled, data, needed), False
    images = spread(folders.unlabelled(root_of(data)), MOST_SAMPLES)
    if not images:
        raise InputError(f"{data}: has no images")
    samples = predicted(model, images, model.classes)
    if not (shown := class_names(samples)):
        raise InputError(f"{data}: the model finds no object in these images")
    if absent := [name for name in model.classes[model._background :] if name not in shown]:
        warn(f"{data}: the model finds no {listing(absent)} here, so those are less protected")
    return samples, True


def predicted(model: Adapter, samples: list[Sample], unlabelled: list[str]) -> list[Sample]:
    """With the model's detections of the `unlabelled` classes added."""
    if not unlabelled:
        return samples
    return [
        filled(one, detect_sample(model, one).above(model.threshold), model.classes, unlabelled)
        for one in track(samples, "Labelling")
    ]


def _labelled(model: Adapter, data: StrPath) -> list[Sample]:
    """Empty if there are no labels. Folders are labels only if one is named for a known class."""
    try:
        dataset = DataSet(data)
    except NoLabelsError:
        return []
    if dataset.has_boxes:
        return data_for(model, data).training()
    samples = dataset.training() if isinstance(model, Classifier) else []
    return [] if set(model.classes).isdisjoint(class_names(samples)) else samples


def _of_known_classes(
    model: Adapter, everything: list[Sample], data: StrPath, needed: Collection[str]
) -> list[Sample]:
    known = set(model.classes)
    samples = [sample for sample in everything if known.issuperset(sample.names)]
    unknown = listing(new_classes(model.classes, class_names(everything), data))
    if not class_names(samples):
        raise InputError(
            f"{data}: no usable image shows any of the model's classes, {listing(model.classes)}"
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

"""The images that a memory is made from, labelled by their files or by the model itself."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import replace

from orthokeep.core.memory.budget import warn_of_no_statistics
from orthokeep.core.memory.memory import blank, header_of
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath
from orthokeep.vision.data import DataSet, NoLabelsError, Sample, class_names, photos_in
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.head import solving
from orthokeep.vision.lesson.new_classes import new_classes
from orthokeep.vision.lesson.pseudo_labels import pseudo_labelled
from orthokeep.vision.models.memory import (
    MOST_SAMPLES,
    make_memory,
    memory_settings,
    spread,
)
from orthokeep.vision.models.model import Model

_MOST_WITH_A_LESSON = 200  # old photos, each of which costs as much time and RAM as a new one


def read_old_images(adapter: BaseAdapter, data: StrPath) -> tuple[list[Sample], bool]:
    """For `remember`: the images, and whether the labels are the model's own predictions."""
    if labelled := _labelled(adapter, data):
        # A detector whose class head is solved would stop finding a class that they do not show.
        needed = adapter.real_classes() if adapter.solvable() and adapter.traits.has_boxes else []
        return _of_known_classes(adapter, labelled, data, needed), False
    samples = pseudo_labelled(adapter, spread(photos_in(data), MOST_SAMPLES), adapter.classes)
    if not class_names(samples):
        raise InputError(f"{data}: the model finds no object in these images")
    if absent := _absent(adapter, samples):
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


def remembering(
    model: Model,
    samples: Sequence[Sample],
    settings: Settings,
    *,
    self_labelled: bool,
    named: bool = False,
) -> Model:
    """With a new memory of these images."""
    adapter, statistics = model.adapter, None
    solvable = adapter.solvable() if adapter.frozen_key else None
    if solvable and settings.method != "input":
        warn_of_no_statistics(settings.method)
    elif solvable and class_names(samples):
        statistics = solving.statistics_of(solvable, samples, self_labelled=self_labelled)
    memory = make_memory(adapter, samples, settings, statistics=statistics, named=named)
    return replace(model, memory=memory, rates=None)


def remembering_too(
    model: Model, samples: Sequence[Sample], statistics: Statistics | None
) -> Model:
    """With these images added to its memory, as one more task."""
    if not model.adapter.steps_can_harm():
        return model
    previous = model.required_memory
    settings = header_of(previous).settings
    memory = make_memory(
        model.adapter, samples, settings, previous, statistics, of_loss=bool(model.rates)
    )
    return replace(model, memory=memory)


def ready_for_a_lesson(
    model: Model,
    new_images: Sequence[Sample],
    unlabelled: Collection[str],
    photos: Sequence[Sample],
) -> Model:
    """With the old `photos` in its memory. If it has none, one is made from what there is."""
    adapter = model.adapter
    settings = memory_settings("auto", None, adapter.traits.schedule)
    if not adapter.steps_can_harm():  # The photos serve as backgrounds instead.
        return (
            model
            if model.memory
            else replace(model, memory=blank(settings, adapter.learning_weights()))
        )
    samples = pseudo_labelled(adapter, photos, adapter.classes)
    if model.memory and samples:
        return remembering_too(model, samples, solving.updated(adapter, samples, model.statistics))
    if model.memory:
        return model
    if not samples and not adapter.differentiable():
        raise InputError(
            "this ONNX model has no memory beside it; copy the .orthokeep.safetensors file that "
            "`export --learnable` wrote, or give --old with unlabelled photos of the old scene"
        )
    if not samples and not adapter.traits.has_boxes:
        raise InputError(
            "this classifier has no memory, and the new images show none of its old classes; give "
            "--old with unlabelled images of those, or run `remember` first"
        )
    if adapter.solvable() and samples:
        model = remembering(model, samples, settings, self_labelled=True)
    else:
        new = [s.only(adapter.classes) for s in pseudo_labelled(adapter, new_images, unlabelled)]
        samples += new
        model = replace(model, memory=make_memory(adapter, samples, settings, stand_ins={*new}))
    _say_what_is_unprotected(_absent(adapter, samples), with_photos=bool(photos))
    return model


def _say_what_is_unprotected(absent: list[str], *, with_photos: bool) -> None:
    if not with_photos:
        classes = f"{listing(absent)}, which it does not find in them, nor " if absent else ""
        warn(
            "the model had no memory, so one was made from the new images and its own detections. "
            f"That cannot protect {classes}scenes that look different, where a new class may be "
            "seen falsely; to protect those, give --old with unlabelled photos of the old scene"
        )
    elif absent:
        warn(f"the model finds no {listing(absent)} in the old photos, so those are less protected")


def _absent(adapter: BaseAdapter, samples: Sequence[Sample]) -> list[str]:
    shown = class_names(samples)
    return [name for name in adapter.real_classes() if name not in shown + adapter.fixed_classes()]


def _labelled(adapter: BaseAdapter, data: StrPath) -> list[Sample]:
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
    adapter: BaseAdapter, everything: list[Sample], data: StrPath, needed: Collection[str]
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

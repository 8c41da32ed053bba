"""Giving a model outputs for new classes, and checking that the old outputs stay as they were."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from orthokeep.core.memory.memory import with_classes
from orthokeep.errors import InputError
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.sample import spelling
from orthokeep.vision.families.base import HANDICAP, BaseAdapter
from orthokeep.vision.inference.detection import detect_sample
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.detections import Detections
from orthokeep.vision.runtime.outputs import REMOVED, is_spare
from orthokeep.vision.runtime.scoring import overlaps

Family = TypeVar("Family", bound=BaseAdapter)

_ROUNDING = 0.03  # of a score
_SAME_PLACE_IOU = 0.4  # a near tie may let suppression keep another box of the same object


def new_classes(known: Sequence[str], named: Sequence[str], source: object) -> list[str]:
    """A name that differs from another only in case is refused, as a likely slip."""
    new = [name for name in named if name not in known]
    spellings = {spelling(name): name for name in known}
    for name in new:
        if is_spare(name):
            raise InputError(f"{source}: {name!r} cannot be the name of a class")
        if other := spellings.get(spelling(name)):
            raise InputError(f"{source}: has the class {name!r} and the model {other!r}; rename it")
    return new


def freed(model: Model, names: Collection[str]) -> Model:
    """With the outputs of these removed classes silent, so that others can take their objects."""
    marked = {REMOVED + name for name in names}
    if not (outputs := [n for n, name in enumerate(model.adapter.classes) if name in marked]):
        return model
    adapter, statistics = model.adapter.copy(), model.statistics
    for output in outputs:
        adapter.silence(output)
        statistics = statistics and statistics.without_class(output)
    memory = model.memory and with_classes(model.memory, adapter.classes, statistics)
    return replace(model, adapter=adapter, memory=memory)


def with_classes_of(old: Family, samples: Sequence[Sample]) -> Family:
    """A copy that has an output for every class in `samples`. The first is its trial image."""
    new, names = old.copy(), [name for name in class_names(samples) if name not in old.classes]
    if names:
        before = detect_sample(old, samples[0])
        new.add_classes(names)
        if fault := _fault(old, new, names, before, detect_sample(new, samples[0])):
            raise InputError(f"{type(old).__name__} cannot be trusted to add a class: {fault}")
    return new


def _fault(
    old: BaseAdapter, new: BaseAdapter, names: list[str], before: Detections, after: Detections
) -> str | None:
    if new.classes != [*old.classes, *names]:
        return "add_classes must put the new names after the old ones in `classes`"
    for adapter, found in ((old, before), (new, after)):
        if len(found.classes) and (index := int(found.classes.max())) >= len(adapter.classes):
            return f"it detects class number {index}, but has only {len(adapter.classes)} names"
    # A new output takes a small share of a softmax, and a faint detection may then drop out.
    share = 1 - 1 / (1 + len(names) * math.exp(-HANDICAP))
    floor = float(min([*before.scores[-1:], *after.scores[-1:]] or [0]))
    floor = floor if len(before.scores) else min(floor, old.threshold)
    for index in {*before.classes.tolist(), *after.classes.tolist()} & {*range(len(old.classes))}:
        (boxes, _, scores), (later_boxes, _, later_scores) = (
            found.at(found.classes == index) for found in (before, after)
        )
        was, now = (float(own[0]) if len(own) else floor for own in (scores, later_scores))
        if abs(now - was) > (share + _ROUNDING) * max(now, was):
            return (
                f"the best score of {old.classes[index]!r} on a trial image went from {was:.3g} to "
                f'{now:.3g} as the head grew; a last "no object" output has to stay last'
            )
        sure = len(boxes) and len(later_boxes) and was >= old.threshold
        if sure and overlaps(boxes[:1], later_boxes).max() < _SAME_PLACE_IOU:
            return f"the boxes of {old.classes[index]!r} on a trial image moved as the head grew"
    return None

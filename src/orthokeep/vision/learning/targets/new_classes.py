"""Giving a model outputs for new classes, and checking that the old outputs stay as they were."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from orthokeep.core.memory.memory import with_classes
from orthokeep.errors import InputError
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.boxes import Detections, overlaps
from orthokeep.vision.data.sample import spelling
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import BIAS_OFFSET, REMOVED, is_spare
from orthokeep.vision.models.protocols import Editable, Predictor

Family = TypeVar("Family", bound=Editable)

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
    """With the outputs of these removed classes disabled, so that others can take their objects."""
    marked = {REMOVED + name for name in names}
    if not (outputs := [n for n, name in enumerate(model.adapter.classes) if name in marked]):
        return model
    adapter, statistics = model.editable.copy(), model.statistics
    for output in outputs:
        adapter.disable_output(output)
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
    old: Predictor, new: Predictor, names: list[str], before: Detections, after: Detections
) -> str | None:
    if new.classes != [*old.classes, *names]:
        return "add_classes must put the new names after the old ones in `classes`"
    for adapter, found in ((old, before), (new, after)):
        if len(found.classes) and (index := int(found.classes.max())) >= len(adapter.classes):
            return f"it detects class number {index}, but has only {len(adapter.classes)} names"
    # A new output takes a small share of a softmax, and a faint detection may then drop out.
    share = 1 - 1 / (1 + len(names) * math.exp(-BIAS_OFFSET))
    floor = float(min([*before.scores[-1:], *after.scores[-1:]] or [0]))
    floor = floor if len(before.scores) else min(floor, old.threshold)
    for index in {*before.classes.tolist(), *after.classes.tolist()} & {*range(len(old.classes))}:
        earlier, later = (found.at(found.classes == index) for found in (before, after))
        was, now = (float(own.scores[0]) if own else floor for own in (earlier, later))
        if abs(now - was) > (share + _ROUNDING) * max(now, was):
            return (
                f"the best score of {old.classes[index]!r} on a trial image went from {was:.3g} to "
                f'{now:.3g} as the head grew; a last "no object" output has to stay last'
            )
        sure = earlier and later and was >= old.threshold
        if sure and overlaps(earlier.boxes[:1], later.boxes).max() < _SAME_PLACE_IOU:
            return f"the boxes of {old.classes[index]!r} on a trial image moved as the head grew"
    return None

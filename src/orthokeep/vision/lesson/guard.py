"""What learning did to the old classes: estimated from the memory, or measured on images."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

import torch

from orthokeep.core.memory.movement import likely_loss, movement
from orthokeep.errors import ForgettingError, InputError, listing
from orthokeep.io.files import StrPath
from orthokeep.progress import track
from orthokeep.vision import defaults
from orthokeep.vision.data import DataSet, Sample, class_names
from orthokeep.vision.families.adapter import Adapter, learning_parameters
from orthokeep.vision.inference.detection import detect_sample
from orthokeep.vision.lesson.pseudo_labels import without_objects
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.scoring import Scorer


class Estimate(TypedDict):
    moved: float  # the outputs of the layers that took steps, on old images, as a share
    forgetting: float | None  # the likely fall in old-class F1; None without class statistics


class Check(TypedDict):
    """The mean F1 of the old classes."""

    before: float
    after: float


def estimate(old: Model, new: Adapter) -> Estimate:
    if old.adapter.fixed_classes() == old.adapter.classes:  # No old score uses what has learned.
        return {"moved": 0.0, "forgetting": None}
    before, forgetting = learning_parameters(old.adapter), None
    was, now = old.adapter.solvable(), new.solvable()
    if old.statistics and was and now and not old.rates:
        before = {name: p for name, p in before.items() if p is not was.class_head.weight}
        forgetting = likely_loss(old.statistics, was.class_head, now.class_head)
    moved = movement(old.required_memory, before, learning_parameters(new))
    return {"moved": moved, "forgetting": forgetting}


def allowed_forgetting(check: StrPath | None, most: float | None) -> float:
    if most is None:
        return defaults.MAX_FORGETTING
    if check is None:
        raise InputError("the most forgetting needs a data set to check it on: give --check")
    if not 0 <= most <= 1:
        raise InputError(f"the most forgetting is a fall in F1, from 0 to 1, not {most}")
    return most


class Guard:
    """Scores the old model at once, so that a bad data set is refused before any learning."""

    def __init__(self, data: StrPath, old: Adapter, allowed: float) -> None:
        self.data, self.classes, self.allowed = data, old.classes, allowed
        self.samples = DataSet(data).requiring(boxes=old.traits.has_boxes).testing()
        if set(old.classes).isdisjoint(class_names(self.samples)):
            raise InputError(f"{data}: shows none of the model's classes, {listing(old.classes)}")
        self.before = _old_class_f1(old, self.samples, self.classes)

    def passed(self, new: Adapter) -> Check:
        after = _old_class_f1(new, self.samples, self.classes)
        if self.before - after > self.allowed:
            raise ForgettingError(
                f"{self.data}: the old classes' F1 would fall from {self.before:.3f} to "
                f"{after:.3f}, which is more than {self.allowed:g}; nothing was written"
            )
        return {"before": self.before, "after": after}


def _old_class_f1(adapter: Adapter, samples: Sequence[Sample], old: Sequence[str]) -> float:
    """Detections of other classes' objects are left out.

    A model stops mistaking those once it has learned them, and that gain would hide a loss.
    """
    found = []
    for sample in track(samples, "Checking"):
        others = [b for name, b in zip(sample.names, sample.boxes, strict=True) if name not in old]
        detections = detect_sample(adapter, sample)
        found.append(without_objects(detections, torch.tensor(others).view(-1, 4)))
    scores = Scorer(adapter.classes, samples, found).scores(adapter.threshold)["classes"]
    return fmean(scores[name]["f1"] for name in class_names(samples) if name in old)

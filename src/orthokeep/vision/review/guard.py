"""Measuring the old classes on labelled images, and refusing a lesson that costs them too much."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath
from orthokeep.progress import track
from orthokeep.vision import defaults
from orthokeep.vision.data import DataSet, Sample, class_names
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.inference.detection import detect_sample
from orthokeep.vision.lesson.pseudo_labels import without_objects
from orthokeep.vision.models.records import Check, Estimate
from orthokeep.vision.runtime.outputs import reported
from orthokeep.vision.runtime.scoring import Scorer


class Limits(NamedTuple):
    """The falls in F1 that a lesson may cause."""

    check: StrPath | None  # the data set on which they are measured
    mean: float
    each: float | None

    @classmethod
    def of(cls, check: StrPath | None, mean: float | None, each: float | None) -> "Limits":
        if mean is not None and check is None:
            raise InputError("the most forgetting needs a data set to check it on: give --check")
        for most in (mean, each):
            if most is not None and not 0 <= most <= 1:
                raise InputError(f"the most forgetting is a fall in F1, from 0 to 1, not {most}")
        return cls(check, defaults.MAX_FORGETTING if mean is None else mean, each)


class Guard:
    """Scores the old model at once, so that a bad data set is refused before any learning."""

    def __init__(self, limits: Limits, old: BaseAdapter) -> None:
        self.limits, self.classes, self.samples = limits, reported(old.classes), list[Sample]()
        if limits.check is not None:
            dataset = DataSet(limits.check).requiring(
                boxes=old.traits.has_boxes, classes=old.classes
            )
            if set(self.classes).isdisjoint(class_names(samples := dataset.testing())):
                raise InputError(
                    f"{limits.check}: shows none of the model's classes, {listing(self.classes)}"
                )
            self.check_on(samples, old)

    def check_on(self, samples: list[Sample], old: BaseAdapter) -> None:
        self.samples, self.before = samples, _old_class_f1(old, samples, self.classes)

    def check(self, new: BaseAdapter) -> Check | None:
        if not self.samples:
            return None
        before, after = self.before, _old_class_f1(new, self.samples, self.classes)
        return {
            "before": fmean(before.values()),
            "after": fmean(after.values()),
            "classes": {name: {"before": before[name], "after": after[name]} for name in before},
        }

    def refusal(self, estimate: Estimate, check: Check | None) -> str | None:
        data, mean, each = self.limits
        fall = falls(estimate, check)
        if (worst := max(fall, key=fall.__getitem__, default=None)) is None:
            return None
        own = check and check["classes"].get(worst)
        if own:
            harm = f"{worst}'s F1 would fall from {own['before']:.3f} to {own['after']:.3f}"
        else:
            harm = f"{worst}'s F1 would likely fall by {fall[worst]:.3f}"
        if check and check["before"] - check["after"] > mean:
            return (
                f"{data}: the old classes' F1 would fall from {check['before']:.3f} to "
                f"{check['after']:.3f}, which is more than {mean:g}; {harm}"
            )
        if each is not None and fall[worst] > each:
            return f"{f'{data}: ' if own else ''}{harm}, which is more than {each:g}"
        return None


def falls(estimate: Estimate, check: Check | None) -> dict[str, float]:
    """Each class's fall in F1: as measured, or else as estimated."""
    measured = check["classes"] if check else {}
    return estimate["classes"] | {n: one["before"] - one["after"] for n, one in measured.items()}


def _old_class_f1(
    adapter: BaseAdapter, samples: Sequence[Sample], old: Sequence[str]
) -> dict[str, float]:
    """Detections of other classes' objects are left out.

    A model stops mistaking those once it has learned them, and that gain would hide a loss.
    """
    found = []
    for sample in track(samples, "Checking"):
        others = [b for name, b in zip(sample.names, sample.boxes, strict=True) if name not in old]
        detections = detect_sample(adapter, sample)
        found.append(without_objects(detections, others))
    scores = Scorer(adapter.classes, samples, found).class_scores(adapter.thresholds())
    return {name: scores[name]["f1"] for name in class_names(samples) if name in old}

"""Refusing a lesson that costs an old class too much, and measuring that on labelled images."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath
from orthokeep.progress import track
from orthokeep.vision import defaults
from orthokeep.vision.data import DataSet, Sample, class_names
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.learning.targets.pseudo_labels import on_objects
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.models.saving.records import Changes, Check
from orthokeep.vision.review.changes import Frame
from orthokeep.vision.scoring import Scorer

_LEAST_CHECKED = 10  # labels of a class, from which the check alone decides


class Limits(NamedTuple):
    """The drops in F1 that a lesson may cause."""

    check: StrPath | None = None  # the data set on which they are measured
    mean: float = defaults.MAX_FORGETTING
    each: float = defaults.MAX_CLASS_FORGETTING

    @classmethod
    def of(
        cls, check: StrPath | None, mean: float | None, each: float | None, *, force: bool
    ) -> "Limits":
        if mean is not None and check is None:
            raise InputError("the most forgetting needs a data set to check it on: give --check")
        for most in (mean, each):
            if most is not None and not 0 <= most <= 1:
                raise InputError(f"the most forgetting is a drop in F1, from 0 to 1, not {most}")
        if force:
            return cls(check, 1, 1)
        mean = defaults.MAX_FORGETTING if mean is None else mean
        return cls(check, mean, max(defaults.MAX_CLASS_FORGETTING, mean) if each is None else each)


class Guard:
    """Runs the old model at once, so that a bad data set is refused before any learning."""

    def __init__(self, limits: Limits, old: Predictor) -> None:
        self.limits, self.old, self.classes = limits, old, reported(old.classes)
        self.samples, self._before = list[Sample](), list[Detections]()
        if limits.check is not None:
            dataset = DataSet(limits.check).requiring(
                boxes=old.traits.has_boxes, classes=old.classes
            )
            if set(self.classes).isdisjoint(class_names(samples := dataset.testing())):
                raise InputError(
                    f"{limits.check}: shows none of the model's classes, {listing(self.classes)}"
                )
            self.samples, self._before = samples, self._detected(old, samples)

    def frames(self, new: Predictor) -> list[Frame]:
        return [*map(Frame, self.samples, self._before, self._detected(new, self.samples))]

    def check(self, new: Predictor, frames: Sequence[Frame]) -> Check | None:
        if not frames:
            return None
        before = self._f1(self.old, [one.before for one in frames])
        after = self._f1(new, [one.after for one in frames])
        return {
            "before": fmean(before.values()),
            "after": fmean(after.values()),
            "classes": {name: {"before": before[name], "after": after[name]} for name in before},
        }

    def drops(self, check: Check | None) -> dict[str, float]:
        """Of the classes that it has enough labels of."""
        return {
            name: own["before"] - own["after"]
            for name, own in (check["classes"] if check else {}).items()
            if sum(one.names.count(name) for one in self.samples) >= _LEAST_CHECKED
        }

    def refusal(
        self, drops: Mapping[str, float], changes: Mapping[str, Changes | None], check: Check | None
    ) -> str | None:
        """What would be lost, if that is too much."""
        data, mean, each = self.limits
        worst, checked = sorted(drops, key=drops.__getitem__, reverse=True), self.drops(check)
        losses = []
        for name in (name for name in worst[:3] if drops[name] > each):
            if check and name in checked:
                before, after = check["classes"][name].values()
                losses.append(f"on {data}, {name}'s F1 would fall from {before:.2f} to {after:.2f}")
            else:
                seen = _evidence(changes.get(name))
                losses.append(f"{name}'s F1 would likely fall by {drops[name]:.2f}, {seen}")
        if check and check["before"] - check["after"] > mean:
            drop = f"from {check['before']:.3f} to {check['after']:.3f}"
            losses.append(f"on {data}, the old classes' F1 would fall {drop}")
        return "; ".join(losses) or None

    def _detected(self, adapter: Predictor, samples: Sequence[Sample]) -> list[Detections]:
        shown = track(samples, "Checking") if samples else ()
        return [adapter.confident(detect_sample(adapter, one)) for one in shown]

    def _f1(self, adapter: Predictor, found: Sequence[Detections]) -> dict[str, float]:
        """Detections of other classes' objects are left out.

        A model stops mistaking those once it has learned them, and that gain would hide a loss.
        """
        others = (one.only({*one.names}.difference(self.classes)).boxes for one in self.samples)
        found = [own.at(~on_objects(own, boxes)) for own, boxes in zip(found, others, strict=True)]
        scores = Scorer(adapter.classes, self.samples, found).class_scores(adapter.thresholds())
        return {n: scores[n]["f1"] for n in class_names(self.samples) if n in self.classes}


def _evidence(changes: Changes | None) -> str:
    if changes and (gone := changes["before"] - changes["kept"]) and gone >= changes["new"]:
        return f"as {gone} of its {changes['before']} sure detections would be lost or renamed"
    if changes and changes["new"]:
        return f"as it would be found in {changes['new']} more places that have no such label"
    return "as the labels seem to overrule the model on real objects of that class"

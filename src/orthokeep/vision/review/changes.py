"""What a lesson has changed, from the model's detections before and after it.

Only sure detections count, since fainter ones come and go by chance.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import IOU, Detections, overlaps
from orthokeep.vision.data.sample import Box
from orthokeep.vision.learning.targets.pseudo_labels import on_objects
from orthokeep.vision.models.inference.detection import detect_in, detect_sample
from orthokeep.vision.models.inference.features import view_features
from orthokeep.vision.models.inference.views import view_of
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.models.saving.records import Changes
from orthokeep.vision.runtime import inference

SURE = 0.25  # as a certainty
_INSIDE = 0.5  # of a detection's area in a labelled object, from which it may be a part of that

Kind = Literal["kept", "lost", "renamed", "new"]


class Frame(NamedTuple):
    """An image with the labels that it has, and each model's confident detections in it."""

    sample: Sample
    before: Detections
    after: Detections


class Outcome(NamedTuple):
    """What became of one object of an old class."""

    kind: Kind
    name: str
    sample: Sample
    box: Box
    other: str | None = None  # the name that it gets if it is renamed, or had if it is new
    asked: bool = False  # the labels call for it to change
    certainty: float = 0  # the old model's


def frames_of(old: Predictor, new: Predictor, samples: Sequence[Sample]) -> Iterator[Frame]:
    """The frozen part runs once, if the two models share it."""
    shared = old.frozen_key and old.frozen_key == new.frozen_key
    for sample in track(samples, "Reviewing"):
        with inference():
            inputs = view_features(old, [view_of(old, sample)])
            before = detect_in(old, inputs, sample.size)
            after = detect_in(new, inputs, sample.size) if shared else detect_sample(new, sample)
        yield Frame(sample, old.confident(before), new.confident(after))


def certainties(adapter: Predictor, found: Detections) -> Floats:
    """How far each score lies on the way from its class's threshold to 1."""
    least = adapter.output_thresholds()[found.classes]
    return (found.scores - least) / (1 - least).clip(min=1e-6)


def outcomes_of(
    old: Predictor, new: Predictor, frame: Frame, absent: Collection[str] = ()
) -> Iterator[Outcome]:
    """The labels ask that the `absent` classes go, and any detection that they contradict."""
    sample, before, after = frame
    were, are = (
        np.array(names, object)[found.classes]
        for names, found in ((old.classes, before), (new.classes, after))
    )
    labels, known = np.array(sample.names, object), set(old.classes)
    same_place = overlaps(before.boxes, after.boxes) >= IOU
    stays = same_place & (were[:, None] == are)
    right_before, right_after = (
        (overlaps(found.boxes, sample.boxes) >= IOU) & (names[:, None] == labels)
        for names, found in ((were, before), (are, after))
    )
    doubtful = [*sample.boxes, *sample.refuted, *(box for _, box in sample.crowds)]
    wrong = on_objects(before, doubtful, _INSIDE) | np.isin(were, [*absent])
    wrong &= ~right_before.any(1)
    certainty = certainties(old, before)
    for row in np.flatnonzero(certainty >= SURE):
        name, box, asked = were[row], tuple(before.boxes[row].tolist()), bool(wrong[row])
        if stays[row].any() or (right_after.any(0) & right_before[row]).any():
            yield Outcome("kept", name, sample, box, asked=asked)
        else:
            other = next(iter(are[same_place[row] & ~stays.any(0)]), None)
            kind: Kind = "renamed" if other else "lost"
            yield Outcome(kind, name, sample, box, other, asked, certainty[row])
    for row in np.flatnonzero((certainties(new, after) >= SURE) & ~stays.any(0)):
        if are[row] in known and not (right_after[row] & right_before.any(0)).any():
            box, other = (
                tuple(after.boxes[row].tolist()),
                next(iter(were[same_place[:, row]]), None),
            )
            yield Outcome("new", are[row], sample, box, other, bool(right_after[row].any()))


def changes_by_class(
    outcomes: Iterable[Outcome], classes: Iterable[str]
) -> dict[str, Changes | None]:
    """Without those that were asked for. None for a class that no frame showed."""
    counts = defaultdict[str, Counter[str]](Counter)
    for one in outcomes:
        counts[one.name][one.kind] += not one.asked
    return {name: _changes(counts[name]) if name in counts else None for name in classes}


def _changes(counts: Counter[str]) -> Changes:
    kept, lost, renamed, new = (counts[kind] for kind in ("kept", "lost", "renamed", "new"))
    before = kept + lost + renamed
    return {"before": before, "kept": kept, "lost": lost, "renamed": renamed, "new": new}

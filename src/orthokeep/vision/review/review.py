"""The review that ends a lesson, and what the history records of it."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from orthokeep.errors import ForgettingError, listing, printable, warn
from orthokeep.io.files import StrPath
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.directories import in_natural_order
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.lesson.folds import Kept
from orthokeep.vision.lesson.lesson import Lesson
from orthokeep.vision.models.records import Change, Quality, Review
from orthokeep.vision.review import doubts
from orthokeep.vision.review.guard import Guard
from orthokeep.vision.review.harm import harm_of
from orthokeep.vision.review.lookalikes import lookalikes_in
from orthokeep.vision.review.quality import own_threshold, quality_of
from orthokeep.vision.runtime.detections import Detections
from orthokeep.vision.runtime.scoring import Scorer


class Reviewed(NamedTuple):
    review: Review
    refusal: str | None  # by the guard
    held_out: Scorer | None
    learned: Scorer | None  # the final model, on images that it has learned from

    def raise_if_refused(self) -> None:
        if self.refusal:
            raise ForgettingError(f"{self.refusal}; nothing was written")


def review(
    lesson: Lesson, new: Sequence[str], guard: Guard, *, by_totals: bool = False
) -> Reviewed:
    """It also gives each `new` class of the lesson's model a threshold of its own, if that helps.

    Labels that come from totals are the model's own guesses, so nothing is judged against those.
    """
    adapter, old = lesson.adapter(), lesson.old.adapter
    held, seen = [] if by_totals else lesson.held_out(), lesson.learned()
    held_out, learned = _scorer(adapter, held), _scorer(adapter, seen)
    if held_out and adapter.traits.has_boxes and lesson.held_out_is_typical():
        own = {name: own_threshold(name, held_out, adapter.threshold) for name in new}
        adapter.set_thresholds({**old.own_thresholds, **{n: t for n, t in own.items() if t}})
    images = [] if by_totals else [kept for kept, _ in seen]
    lookalikes = [*lookalikes_in(lesson.old, adapter, images, held)]
    harm = harm_of(lesson.old, adapter, seen, lesson.unlabelled, lookalikes)
    check = guard.check(adapter)
    labelled = [] if by_totals else class_names(lesson.labelled)
    judged = new or labelled
    thresholds, quality = adapter.thresholds(), dict[str, Quality | None](dict.fromkeys(judged))
    if held_out and learned:
        for name in judged:
            taken = harm.taken.get(name, 0)
            quality[name] = quality_of(name, held_out, learned, thresholds[name], taken)
    found = [*doubts.of_harm(harm, check)]
    if not by_totals:
        found += doubts.of_names(lookalikes, old.classes)
        found += doubts.of_pictures(adapter, lesson.labelled)
        for name in sorted(set(new).difference(doubt["class"] for doubt in found)):
            found += doubts.of_boxes(name, quality[name])
        for name in sorted(set(judged).difference(doubt["class"] for doubt in found)):
            found += doubts.of_fit(name, learned, thresholds[name]) if learned else ()
    for doubt in found:
        doubt["text"] = printable(doubt["text"])  # which may hold a file's name
    result: Review = {
        "quality": quality,
        "estimate": harm.estimate,
        "check": check,
        "doubts": found,
    }
    return Reviewed(result, guard.refusal(harm.estimate, check), held_out, learned)


def warn_of_doubts(review: Review) -> None:
    for text in dict.fromkeys(doubt["text"] for doubt in review["doubts"]):
        warn(text)


def _scorer(adapter: BaseAdapter, images: Sequence[tuple[Kept, Detections]]) -> Scorer | None:
    samples, found = [kept.sample for kept, _ in images], [own for _, own in images]
    return Scorer(adapter.classes, samples, found) if images else None


def change_of(
    images: Sequence[Sample],
    new: Sequence[str],
    review: Review,
    data: StrPath,
    root: Path,
    replaced: str | None = None,
    absent: Collection[str] = (),
) -> Change:
    instead = f" in place of {replaced}" if replaced else ""
    what = f" {listing(new)}{instead}" if new else ""
    without = f" with no {listing(absent)}" if absent else ""
    return {
        "command": "learn",
        "text": f"Learned{what} from {len(images):,} image{'s' * (len(images) != 1)}{without}.",
        "data": printable(os.fspath(data)),
        "images": [
            printable(Path(os.path.relpath(one, root)).as_posix())
            for one in in_natural_order(one.image for one in images)
        ],
        "new_classes": list(new),
        "objects": dict(sorted(Counter(name for one in images for name in one.names).items())),
        "review": review,
        "joined": [],
    }

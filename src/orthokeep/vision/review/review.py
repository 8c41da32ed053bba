"""The review that ends a lesson, and what the history records of it."""

import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from orthokeep.errors import ForgettingError, listing, printable, warn
from orthokeep.io.files import StrPath
from orthokeep.vision.data import Sample, class_names, spread
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.data.directories import in_natural_order
from orthokeep.vision.learning.folds import KeptImage
from orthokeep.vision.learning.lesson import Lesson
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.models.saving.records import Change, Quality, Review
from orthokeep.vision.review import doubts
from orthokeep.vision.review.changes import Frame, Outcome, changes_by_class, frames_of, outcomes_of
from orthokeep.vision.review.guard import Guard
from orthokeep.vision.review.harm import f1_drops
from orthokeep.vision.review.lookalikes import lookalikes_in
from orthokeep.vision.review.quality import distinct_items, own_threshold, quality_of
from orthokeep.vision.scoring import Scorer

_MOST_OTHER_FRAMES = 100  # of the old photos, and again of a camera's
_ADVICE = (
    "Check the labels. --report shows what changes, --old or --check gives the review more to go "
    "by, and --force accepts the lesson"
)


class Reviewed(NamedTuple):
    review: Review
    refusal: str | None  # what the guard will not let be lost
    outcomes: list[Outcome]
    held_out: Scorer | None = None
    learned: Scorer | None = None  # the final model, on images that it has learned from

    def raise_if_refused(self, advice: str = _ADVICE) -> None:
        if self.refusal:
            raise ForgettingError(f"{self.refusal}. The model is as it was. {advice}")


def review(
    lesson: Lesson,
    new: Sequence[str],
    guard: Guard,
    *,
    absent: Collection[str] = (),
    recent: Sequence[Sample] = (),
    by_totals: bool = False,
) -> Reviewed:
    """It also gives each `new` class of the lesson's model a threshold of its own, if that helps.

    Args:
        absent: The classes that the user has named as absent.
        recent: Frames that have no labels, and may show what the lesson is about.
        by_totals: The labels are the model's own guesses, so nothing is judged against them.
    """
    adapter, old = lesson.adapter(), lesson.old.adapter
    held = [] if by_totals else lesson.held_out()
    held_out = _scorer(adapter, held)
    if held_out and adapter.traits.has_boxes and lesson.held_out_is_typical():
        own = {name: own_threshold(name, held_out, adapter.threshold) for name in new}
        adapter.set_thresholds({**old.class_thresholds, **{n: t for n, t in own.items() if t}})
    seen = lesson.learned()
    learned = _scorer(adapter, seen)
    images = [] if by_totals else [kept for kept, _ in seen]
    lookalikes = [*lookalikes_in(lesson.old, images, lesson.absent)]
    outcomes, twinned = _outcomes(lesson, seen, absent), {one.old for one in lookalikes}
    reviewed = compared(
        lesson.old, adapter, guard, outcomes, absent=absent, twinned=twinned, recent=recent
    )

    result, thresholds = reviewed.review, adapter.thresholds()
    judged = new or ([] if by_totals else class_names(lesson.labelled))
    result["quality"] = quality = dict[str, Quality | None](dict.fromkeys(judged))
    if held_out and learned:
        items = distinct_items([kept.labelled for kept, _ in held], judged)
        quality |= {n: quality_of(n, held_out, learned, thresholds[n], items[n]) for n in judged}
    found = result["doubts"]
    if not by_totals:
        found += doubts.of_names(lookalikes, old.classes, result)
        found += doubts.of_pictures(adapter, lesson.labelled)
        for name in sorted(set(new).difference(doubt["class"] for doubt in found)):
            found += doubts.of_boxes(name, quality[name])
        for name in sorted(set(judged).difference(doubt["class"] for doubt in found)):
            found += doubts.of_fit(name, learned, thresholds[name]) if learned else ()
    for doubt in found:
        doubt["text"] = printable(doubt["text"])  # which may hold a file's name
    return reviewed._replace(held_out=held_out, learned=learned)


def compared(
    old: Model,
    new: Predictor,
    guard: Guard,
    outcomes: Sequence[Outcome] = (),
    *,
    absent: Collection[str] = (),
    twinned: Collection[str] = (),
    recent: Sequence[Sample] = (),
) -> Reviewed:
    """What `new` costs the classes of `old`: by the `outcomes` so far, and in further frames.

    The `recent` ones say nothing of a class that the labels correct, since it should change there.
    """

    def in_frames(frames: Iterable[Frame]) -> list[Outcome]:
        return [one for frame in frames for one in outcomes_of(old.adapter, new, frame)]

    corrected = {one.name for one in outcomes if one.asked}
    checked = guard.frames(new)
    lately = in_frames(frames_of(old.adapter, new, spread(recent, _MOST_OTHER_FRAMES)))
    certain = [*outcomes, *in_frames(checked)]
    unlike = (one for one in lately if one.name not in corrected)
    check, everything = guard.check(new, checked), certain + lately
    drops = f1_drops(old, new, [*certain, *unlike], absent, twinned) | guard.drops(check)
    changes = changes_by_class(everything, old.adapter.real_classes())
    asked = Counter(one.name for one in everything if one.asked and one.kind in ("lost", "renamed"))
    result: Review = {
        "quality": {},
        "changes": changes,
        "asked": dict(sorted(asked.items())),
        "estimate": {"classes": drops},
        "check": check,
        "doubts": [*doubts.of_harm(drops)],
    }
    return Reviewed(result, guard.refusal(drops, changes, check), everything)


def _outcomes(
    lesson: Lesson, seen: Sequence[tuple[KeptImage, Detections]], absent: Collection[str]
) -> list[Outcome]:
    """In the lesson's images and its old photos.

    `--labels all` is easily given by mistake. So it excuses a loss only if it is all that the
    lesson says, or if class statistics can tell whether real objects are lost too.
    """
    old, new = lesson.old.adapter, lesson.adapter()
    if not class_names(lesson.labelled) or lesson.old.statistics_of_every_class:
        absent = lesson.complete
    outcomes: list[Outcome] = []
    for kept, found in seen:
        frame = Frame(kept.labelled, kept.before, new.confident(found))
        outcomes += outcomes_of(old, new, frame, absent)
    for frame in frames_of(old, new, spread(lesson.old_photos, _MOST_OTHER_FRAMES)):
        outcomes += outcomes_of(old, new, frame)
    return outcomes


def warn_of_doubts(review: Review) -> None:
    for text in dict.fromkeys(doubt["text"] for doubt in review["doubts"]):
        warn(text)


def _scorer(adapter: Predictor, images: Sequence[tuple[KeptImage, Detections]]) -> Scorer | None:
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

"""The page of `learn --report`."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orthokeep.io.files import StrPath
from orthokeep.io.html import write_page
from orthokeep.vision.data import class_names
from orthokeep.vision.lesson.lesson import Lesson
from orthokeep.vision.models.records import Review
from orthokeep.vision.report.photos import Photo, worst_photos
from orthokeep.vision.review.guard import falls
from orthokeep.vision.review.review import Reviewed
from orthokeep.vision.runtime.outputs import reported
from orthokeep.vision.runtime.scoring import IOU, Scorer, overlaps

_GOOD, _FAIR = 0.8, 0.6  # F1
_MOST_ROWS = 50  # of old classes, of which those that suffer most are shown


class _Verdict(NamedTuple):
    tone: str  # good, fair or bad
    text: str


def write_report(path: Path, lesson: Lesson, reviewed: Reviewed, data: StrPath) -> None:
    adapter, old, review = lesson.adapter(), lesson.old.adapter, reviewed.review
    labelled, seen = (
        Counter(name for sample in part for name in sample.names)
        for part in (lesson.labelled, lesson.seen)
    )
    fall = falls(review["estimate"], review["check"])
    known = sorted(old.real_classes(), key=lambda name: -fall.get(name, -1))
    write_page(
        path,
        __package__,
        "lesson.html.jinja",
        verdict=_verdict(review, reviewed.refusal),
        review=review,
        data=str(data),
        images=len(lesson.seen),
        has_boxes=adapter.traits.has_boxes,
        new=[name for name in reported(adapter.classes) if name not in old.classes],
        old=known[:_MOST_ROWS],
        more_old=len(known[_MOST_ROWS:]),
        fixed=old.fixed_classes(),
        thresholds=adapter.thresholds(),
        labelled=labelled,
        filled=dict((seen - labelled).most_common()),
        unlabelled=bool(lesson.unlabelled),
        held_out=bool(reviewed.held_out),
        photos=_photos(lesson, reviewed.held_out or reviewed.learned),
    )


def _verdict(review: Review, refusal: str | None) -> _Verdict:
    if refusal:
        return _Verdict("bad", f"Refused, and no model was written. {refusal}.")
    if review["doubts"]:
        return _Verdict("bad", "Do not ship this yet: the lesson raises doubts.")
    if not (known := [one["f1"] for one in review["quality"].values() if one]):
        return _Verdict("fair", "Nothing looks wrong, but there is too little to judge it by.")
    if min(known) >= _GOOD:
        return _Verdict("good", "Learned well, and nothing looks wrong.")
    if min(known) >= _FAIR:
        return _Verdict("fair", "Learned fairly well, and nothing looks wrong.")
    return _Verdict("bad", "Learned poorly, though nothing looks wrong with the labels.")


def _photos(lesson: Lesson, scorer: Scorer | None) -> list[Photo]:
    """Of the classes that have labels. The others' truth is only the old model's opinion."""
    if not scorer:
        return []
    adapter, named = lesson.adapter(), set(class_names(lesson.labelled))
    shown = named | set(adapter.classes).difference(lesson.unlabelled)
    samples = [sample.only(shown) for sample in scorer.samples]
    found = []
    for sample, image in zip(samples, scorer.images, strict=True):
        on_a_label = (overlaps(image.boxes, sample.boxes) >= IOU).any(1)
        rows = np.isin(np.array(scorer.labels)[image.classes], [*shown]) | on_a_label
        found.append((image.boxes[rows], image.classes[rows], image.scores[rows]))
    judged = Scorer(scorer.labels, samples, found).judged(adapter.thresholds())
    return worst_photos(samples, judged, has_boxes=adapter.traits.has_boxes)

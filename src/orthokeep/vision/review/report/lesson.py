"""The page of `learn --report`."""

from collections import Counter
from pathlib import Path

import numpy as np

from orthokeep.errors import listing
from orthokeep.io.files import StrPath
from orthokeep.io.html import write_page
from orthokeep.vision.data import class_names
from orthokeep.vision.data.boxes import IOU, Detections, overlaps
from orthokeep.vision.learning.lesson import Lesson
from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.saving.records import Review
from orthokeep.vision.review.report.changes import crops_of
from orthokeep.vision.review.report.photos import Photo, worst_photos
from orthokeep.vision.review.review import Reviewed
from orthokeep.vision.review.verdict import unchecked, verdict_of
from orthokeep.vision.scoring import Scorer

_MOST_ROWS = 50  # of old classes, of which those that suffer most are shown
_MOST_NAMES = 12
_LEAST_CHANGE = 0.005  # in F1


def write_report(path: Path, lesson: Lesson, reviewed: Reviewed, data: StrPath) -> None:
    adapter, old, review = lesson.adapter(), lesson.old.adapter, reviewed.review
    labelled, seen = (
        Counter(name for sample in part for name in sample.names)
        for part in (lesson.labelled, lesson.seen)
    )
    drops = review["estimate"]["classes"]
    known = sorted(old.real_classes(), key=lambda name: -drops.get(name, -1))
    changed = [name for name in known if labelled[name] or _has_changed(name, review)]
    blind = [name for name in unchecked(review) if name not in changed]
    write_page(
        path,
        __package__,
        "lesson.html.jinja",
        verdict=verdict_of(review, reviewed.refusal),
        review=review,
        crops=crops_of(reviewed.outcomes),
        data=str(data),
        images=len(lesson.seen),
        has_boxes=adapter.traits.has_boxes,
        new=[name for name in reported(adapter.classes) if name not in old.classes],
        old=changed[:_MOST_ROWS],
        more_old=len(changed[_MOST_ROWS:]),
        unchanged=listing([name for name in known if name not in changed + blind], _MOST_NAMES),
        unchecked=listing(blind, _MOST_NAMES),
        thresholds=adapter.thresholds(),
        labelled=labelled,
        filled=dict((seen - labelled).most_common()),
        unlabelled=bool(lesson.unlabelled),
        held_out=bool(reviewed.held_out),
        photos=_photos(lesson, reviewed.held_out or reviewed.learned),
    )


def _has_changed(name: str, review: Review) -> bool:
    own, check = review["changes"].get(name), review["check"]
    measured = check and check["classes"].get(name)
    drop = (
        measured["before"] - measured["after"]
        if measured
        else review["estimate"]["classes"].get(name, 0)
    )
    moved = own and (own["lost"] or own["renamed"] or own["new"])
    return bool(moved or name in review["asked"] or abs(drop) >= _LEAST_CHANGE)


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
        found.append(Detections(image.boxes, image.classes, image.scores).at(rows))
    judged = Scorer(scorer.labels, samples, found).judged(adapter.thresholds())
    return worst_photos(samples, judged, has_boxes=adapter.traits.has_boxes)

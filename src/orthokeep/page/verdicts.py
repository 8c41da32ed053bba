"""A lesson's review, in words for someone who has never heard of F1. Scores are out of 100."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from orthokeep.errors import listing
from orthokeep.page.views import Detection, objects_in
from orthokeep.vision.data.boxes import IOU, Detections, overlaps
from orthokeep.vision.data.sample import Box
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.defaults import MAX_CLASS_FORGETTING
from orthokeep.vision.discovery.answers import Answer
from orthokeep.vision.models.saving.records import Doubt, Entry, Review
from orthokeep.vision.review.changes import Frame, Outcome
from orthokeep.vision.review.report.changes import Crops, crops_of
from orthokeep.vision.review.review import Reviewed
from orthokeep.vision.review.verdict import Verdict, tone_of, unchecked

ENOUGH = 60  # answers for one name, after which more add little

_FEW = 25  # right answers, which are likely to be of one variety
_NOTICEABLE = 0.02  # a drop in F1
_LEFT, _LEAST_TO_LOSE = 0.2, 10  # the share of a class's objects that stay, and their number
_SAME_IOU = 0.9
_LEARNED = {
    "good": "It has learned this well.",
    "fair": "It has learned this fairly well.",
    "bad": "It has learned this poorly.",
}
_DOUBTS = {
    "harm": "",  # The findings say how much.
    "lookalike": "Some answers go against what the model knows about {}.",
    "boxes": "What is ticked as {} does not seem to be one kind of object.",
    "fit": "It misses many of the very objects that are ticked as {}. Do their boxes fit?",
}


class Seen(NamedTuple):
    """Frames with their named detections before and after. The first two are by id."""

    answered: Mapping[str, Frame]
    shown: Mapping[str, Frame]
    recent: list[Frame]


class Compared(BaseModel):
    frame: str
    size: Size
    before: list[Detection]
    after: list[Detection]


class Suspect(BaseModel):
    """An answer that is worth a second look."""

    id: int
    frame: str
    size: Size
    box: Box
    text: str


class Result(BaseModel):
    id: str  # of the model that it has made
    parent: str  # of the model that it began with
    new_classes: list[str]
    tone: str
    verdict: str
    findings: list[str]
    doubts: list[str]
    frames: list[Compared]
    changes: list[Crops] = []
    harmful: bool = False  # the guard would refuse it
    changed: bool = True  # any detection
    suspects: list[Suspect] = []
    more: dict[str, int] = {}  # answers that are worth giving, by name


def result_of(
    entry: Entry, reviewed: Reviewed, answers: Mapping[int, Answer], seen: Seen
) -> Result:
    review, harmful = reviewed.review, bool(reviewed.refusal)
    changed = any(map(_differs, [*seen.answered.values(), *seen.recent]))
    doubts = [*dict.fromkeys(filter(None, map(_in_words, review["doubts"])))]
    tone, verdict = _verdict(review, harmful=harmful, changed=changed)
    more = _worth_giving(review, answers)
    return Result(
        id=entry["id"],
        parent=entry["parent"],
        new_classes=entry["new_classes"],
        tone=tone,
        verdict=verdict,
        findings=[entry["text"], *_findings(review, more)] if changed else [],
        doubts=doubts,
        frames=[
            Compared(frame=id, size=one.size, before=objects_in(before), after=objects_in(after))
            for id, (one, before, after) in seen.shown.items()
        ],
        changes=crops_of([*reviewed.outcomes, *_newly_found(entry["new_classes"], seen.recent)]),
        harmful=harmful,
        changed=changed,
        suspects=[*_suspects(review, answers, seen.answered)],
        more=more,
    )


def worth_giving(answers: int, right: int) -> int:
    """About half of the look-alikes are right."""
    return max(ENOUGH - answers, 2 * (_FEW - right), 0)


def _worth_giving(review: Review, answers: Mapping[int, Answer]) -> dict[str, int]:
    given = Counter(one.name for one in answers.values())
    right = Counter(one.name for one in answers.values() if one.right)
    more = {}
    for name, quality in review["quality"].items():
        objects = max(right[name], quality["objects"] if quality else 0)
        least = ENOUGH // 2 if quality and quality["more_labels_help"] else 0
        more[name] = max(worth_giving(max(given[name], 2 * objects), objects), least)
    return more


def _verdict(review: Review, *, harmful: bool, changed: bool) -> Verdict:
    if not changed:
        return Verdict("bad", "This lesson changes nothing. It needs more answers.")
    if harmful:
        return Verdict("bad", "This lesson would harm what the model knows. Check your answers.")
    if review["doubts"]:
        return Verdict("bad", "Some answers look wrong. Check them before you accept this.")
    for name, own in review["changes"].items():
        if own and own["before"] >= _LEAST_TO_LOSE and own["kept"] <= _LEFT * own["before"]:
            return Verdict("fair", f"It would hardly find {name} any more. Is that what you want?")
    if not (known := [one["f1"] for one in review["quality"].values() if one]):
        return Verdict("fair", "Nothing looks wrong, but there is too little to judge it by.")
    return Verdict(tone := tone_of(min(known)), _LEARNED[tone])


def _in_words(doubt: Doubt) -> str:
    words = _DOUBTS.get(doubt.get("kind", ""))
    return doubt["text"] if words is None else words.format(doubt["class"])


def _findings(review: Review, more: Mapping[str, int]) -> Iterator[str]:
    for name, quality in review["quality"].items():
        advice = f"About {more[name]} more answers are worth giving."
        advice = advice if more[name] else "More answers would add little."
        if quality:
            yield (
                f"On answers that it was not shown, it scores {100 * quality['f1']:.0f} out of 100 "
                f"for {name}, where misses and false alarms both count. {advice}"
            )
        else:
            yield f"There are too few answers to tell how well it knows {name}. {advice}"
    drops = review["estimate"]["classes"]
    for name in (name for name, drop in drops.items() if drop >= _NOTICEABLE):
        yield f"Its score for {name} may fall by about {100 * drops[name]:.0f} out of 100."
    changes = [own for own in review["changes"].values() if own]
    if before := sum(own["before"] for own in changes):
        kept = sum(own["kept"] for own in changes)
        yield f"It still finds {kept} of the {before} other objects that it was sure of."
    if names := unchecked(review):
        yield f"No frame showed {listing(names, 4)}, so that is unchecked."


def _suspects(
    review: Review, answers: Mapping[int, Answer], frames: Mapping[str, Frame]
) -> Iterator[Suspect]:
    """Those that overrule a class which suffers, and those that a doubtful class did not learn."""
    hurt = {n for n, drop in review["estimate"]["classes"].items() if drop > MAX_CLASS_FORGETTING}
    hurt |= {one["class"] or "" for one in review["doubts"] if one.get("kind") == "lookalike"}
    unlearned = {one["class"] for one in review["doubts"] if one.get("kind") in ("boxes", "fit")}
    for id, one in answers.items():
        if one.frame not in frames:
            continue
        sample, before, after = frames[one.frame]
        if overruled := [
            name for name in _names_at(before, one.box) if name in hurt and one.denies(name)
        ]:
            text = f"Ticked as {one.in_words()}, but it looks like {overruled[0]}."
        elif one.right and one.name in unlearned and one.name not in _names_at(after, one.box):
            text = f"Ticked as {one.in_words()}, but it is unlike the others."
        else:
            continue
        yield Suspect(id=id, frame=one.frame, size=sample.size, box=one.box, text=text)


def _newly_found(classes: list[str], frames: list[Frame]) -> Iterator[Outcome]:
    """Of the new classes. What had another name is among the review's own outcomes."""
    for sample, before, after in frames:
        gone = before.at(np.array([not _stays(*one, after) for one in _objects(before)], bool))
        for name, box in _objects(after):
            if name in classes and not _names_at(gone, box):
                yield Outcome("new", name, sample, box)


def _differs(frame: Frame) -> bool:
    _, before, after = frame
    moved = (not _stays(*one, after, _SAME_IOU) for one in _objects(before))
    return len(before) != len(after) or any(moved)


def _stays(name: str, box: Box, after: Detections, least: float = IOU) -> bool:
    return name in _names_at(after, box, least)


def _names_at(found: Detections, box: Box, least: float = IOU) -> list[str]:
    return found.at(overlaps(found.boxes, box)[:, 0] >= least).names


def _objects(found: Detections) -> Iterator[tuple[str, Box]]:
    return zip(found.names, map(tuple, found.boxes.tolist()), strict=True)

"""A lesson's review in one sentence."""

from typing import NamedTuple

from orthokeep.vision.models.records import Review

_GOOD, _FAIR = 0.8, 0.6  # F1


class Verdict(NamedTuple):
    tone: str  # good, fair or bad
    text: str


def verdict_of(review: Review, refusal: str | None = None) -> Verdict:
    if refusal:
        return Verdict("bad", f"Refused, and no model was written. {refusal}.")
    if review["doubts"]:
        return Verdict("bad", "Do not ship this yet: the lesson raises doubts.")
    if not (known := [one["f1"] for one in review["quality"].values() if one]):
        return Verdict("fair", "Nothing looks wrong, but there is too little to judge it by.")
    if min(known) >= _GOOD:
        return Verdict("good", "Learned well, and nothing looks wrong.")
    if min(known) >= _FAIR:
        return Verdict("fair", "Learned fairly well, and nothing looks wrong.")
    return Verdict("bad", "Learned poorly, though nothing looks wrong with the labels.")

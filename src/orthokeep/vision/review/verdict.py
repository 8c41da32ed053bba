"""A lesson's review in one sentence."""

from typing import NamedTuple

from orthokeep.errors import listing
from orthokeep.vision.models.saving.records import Review

_GOOD, _FAIR = 0.8, 0.6  # F1
_LEARNED = {
    "good": "Learned well, and nothing looks wrong.",
    "fair": "Learned fairly well, and nothing looks wrong.",
    "bad": "Learned poorly, though nothing looks wrong with the labels.",
}


class Verdict(NamedTuple):
    tone: str  # good, fair or bad
    text: str


def tone_of(f1: float) -> str:
    return "good" if f1 >= _GOOD else "fair" if f1 >= _FAIR else "bad"


def unchecked(review: Review) -> list[str]:
    """The old classes of which no frame showed an object that the labels left alone."""
    checked = review["check"]["classes"] if review["check"] else {}
    changes = review["changes"].items()
    return [name for name, own in changes if name not in checked and not (own and own["before"])]


def verdict_of(review: Review, refusal: str | None = None) -> Verdict:
    if refusal:
        return Verdict("bad", f"Refused, and no model was written: {refusal}.")
    if review["doubts"]:
        return Verdict("bad", "Do not ship this yet: the lesson raises doubts.")
    if blind := [name for name in unchecked(review) if name in review["asked"]]:
        return Verdict("fair", f"It changes {listing(blind)}, and no frame shows what that costs.")
    if not (known := [one["f1"] for one in review["quality"].values() if one]):
        return Verdict("fair", "Nothing looks wrong, but there is too little to judge it by.")
    return Verdict(tone := tone_of(min(known)), _LEARNED[tone])

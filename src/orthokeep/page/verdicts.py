"""A lesson's review, in words for someone who has never heard of F1."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from orthokeep.page.views import Detection
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.models.records import Entry, Review
from orthokeep.vision.review.verdict import verdict_of

_NOTICEABLE = 0.02  # a fall in F1
_FEW = 25  # objects, which are likely to be of one variety


class Compared(BaseModel):
    frame: str
    size: Size
    before: list[Detection]
    after: list[Detection]


class Result(BaseModel):
    id: str  # of the model that it has made
    parent: str  # of the model that it began with
    new_classes: list[str]
    tone: str
    verdict: str
    findings: list[str]
    doubts: list[str]
    frames: list[Compared]


def result_of(entry: Entry, warnings: Sequence[str], frames: list[Compared]) -> Result:
    review = entry["review"]
    assert review
    tone, verdict = verdict_of(review)
    notes = [f"{text[0].upper()}{text[1:]}." for text in dict.fromkeys(warnings)]
    doubts = dict.fromkeys(one["text"].replace("F1", "score") for one in review["doubts"])
    return Result(
        id=entry["id"],
        parent=entry["parent"],
        new_classes=entry["new_classes"],
        tone=tone,
        verdict=verdict,
        findings=[entry["text"], *_findings(review), *notes],
        doubts=[*doubts],
        frames=frames,
    )


def _findings(review: Review) -> Iterator[str]:
    for name, quality in review["quality"].items():
        if quality:
            helps = quality["more_labels_help"] or quality["objects"] < _FEW
            more = "are likely to help" if helps else "may not add much"
            yield (
                f"On answers that it was not shown, it scores {100 * quality['f1']:.0f} out of 100 "
                f"for {name}, where misses and false alarms both cost points. More answers {more}."
            )
        else:
            yield f"There are too few answers to tell how well it knows {name}."
    falls = review["estimate"]["classes"]
    if hurt := {name: fall for name, fall in falls.items() if fall >= _NOTICEABLE}:
        for name, fall in hurt.items():
            yield f"It may lose about {100 * fall:.0f} points on {name}."
    else:
        yield "What it knew before looks unharmed."

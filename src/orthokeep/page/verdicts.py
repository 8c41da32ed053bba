"""A lesson's review, in words for someone who has never heard of F1."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from orthokeep.errors import listing
from orthokeep.page.views import Detection
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.models.saving.records import Entry, Review
from orthokeep.vision.review.report.changes import Crops, crops_of
from orthokeep.vision.review.review import Reviewed
from orthokeep.vision.review.verdict import Verdict, unchecked, verdict_of

_HARMFUL = Verdict("bad", "This lesson would harm what the model knows. Check your answers.")
_NOTICEABLE = 0.02  # a drop in F1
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
    changes: list[Crops] = []
    harmful: bool = False  # the guard would refuse it


def result_of(
    entry: Entry, reviewed: Reviewed, warnings: Sequence[str], frames: list[Compared]
) -> Result:
    review, harmful = reviewed.review, bool(reviewed.refusal)
    tone, verdict = _HARMFUL if harmful else verdict_of(review)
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
        changes=crops_of(reviewed.outcomes),
        harmful=harmful,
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
    drops = review["estimate"]["classes"]
    for name in (name for name, drop in drops.items() if drop >= _NOTICEABLE):
        yield f"It may lose about {100 * drops[name]:.0f} points on {name}."
    changes = [own for own in review["changes"].values() if own]
    if before := sum(own["before"] for own in changes):
        kept = sum(own["kept"] for own in changes)
        yield f"It still finds {kept} of the {before} other objects that it was sure of."
    if names := unchecked(review):
        yield f"No frame showed {listing(names)}, so that is unchecked."

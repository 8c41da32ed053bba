"""A lesson's review in sentences."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from orthokeep.cli.printing import FEW_CLASSES
from orthokeep.errors import listing

if TYPE_CHECKING:
    from orthokeep.vision.models.saving.records import Check, Quality, Review


def review_lines(review: "Review", *, judged: bool = True) -> Iterator[str]:
    """Of many classes, the weakest."""
    quality = sorted(review["quality"].items(), key=lambda one: one[1]["f1"] if one[1] else 0)
    if judged:
        yield from (_of_quality(*one) for one in quality[:FEW_CLASSES])
        if left_out := len(quality[FEW_CLASSES:]):
            yield f"{left_out} more classes went better."
    yield from _of_changes(review)
    if check := review["check"]:
        yield from _of_check(check)
    yield from (f"Doubt: {text}" for text in dict.fromkeys(d["text"] for d in review["doubts"]))


def _of_quality(name: str, quality: "Quality | None") -> str:
    if not quality:
        return f"{name}: too few images to hold some out, so it is not known how well it went."
    more = "likely to help" if quality["more_labels_help"] else "unlikely to help much"
    return (
        f"{name}: F1 on fresh images is about {quality['f1']:.2f} ({quality['low']:.2f} to "
        f"{quality['high']:.2f}). More labels are {more}."
    )


def _of_changes(review: "Review") -> Iterator[str]:
    from orthokeep.vision.review.verdict import unchecked

    if asked := review["asked"]:
        counts = listing(f"{name} {count}" for name, count in asked.items())
        yield f"Sure detections that changed as the labels asked: {counts}."
    shown = {name: own for name, own in review["changes"].items() if own and any(own.values())}
    if before := sum(own["before"] for own in shown.values()):
        kept = sum(own["kept"] for own in shown.values())
        yield f"Of the other sure detections of old classes, {kept} of {before} are kept."
    drops = review["estimate"]["classes"]
    for name in sorted(shown, key=lambda name: -drops.get(name, 0))[:FEW_CLASSES]:
        if (own := shown[name])["before"] > own["kept"] or own["new"]:
            parts = (f"{count} {kind}" for kind, count in own.items() if count and kind != "before")
            yield f"  {name}: {', '.join(parts)}."
    if names := unchecked(review):
        yield f"Unchecked, since no frame showed them: {listing(names)}. --old can show them."


def _of_check(check: "Check") -> Iterator[str]:
    yield f"Checked: the old classes' F1 was {check['before']:.3f} and is {check['after']:.3f}."
    name, own = min(check["classes"].items(), key=lambda one: one[1]["after"] - one[1]["before"])
    if own["after"] < own["before"]:
        drop = f"from {own['before']:.3f} to {own['after']:.3f}"
        yield f"The one that suffers most is {name}, {drop}."

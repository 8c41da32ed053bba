"""A lesson's review in sentences."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from orthokeep.cli.printing import FEW_CLASSES

if TYPE_CHECKING:
    from orthokeep.vision.models.records import Check, Estimate, Quality, Review


def review_lines(review: "Review", *, judged: bool = True) -> Iterator[str]:
    """Of many classes, the weakest."""
    quality = sorted(review["quality"].items(), key=lambda one: one[1]["f1"] if one[1] else 0)
    if judged:
        yield from (_of_quality(*one) for one in quality[:FEW_CLASSES])
        if left_out := len(quality[FEW_CLASSES:]):
            yield f"{left_out} more classes went better."
    yield from _of_estimate(review["estimate"], named=not review["check"])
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


def _of_estimate(estimate: "Estimate", *, named: bool) -> Iterator[str]:
    moved, forgetting, falls = estimate["moved"], estimate["forgetting"], estimate["classes"]
    if moved:
        yield f"On old images, the layers' outputs are likely to have moved by {moved:.1%}."
    elif forgetting is None:
        yield "The old weights are frozen. A class that was corrected may miss look-alikes."
    if forgetting is not None:
        yield f"The old classes' F1 is likely to change by {_change(forgetting)}."
    if named and falls and round(falls[worst := max(falls, key=falls.__getitem__)], 2) > 0:
        yield f"The one that suffers most is likely {worst}, by {_change(falls[worst])}."


def _of_check(check: "Check") -> Iterator[str]:
    yield f"Checked: the old classes' F1 was {check['before']:.3f} and is {check['after']:.3f}."
    name, own = min(check["classes"].items(), key=lambda one: one[1]["after"] - one[1]["before"])
    if own["after"] < own["before"]:
        fall = f"from {own['before']:.3f} to {own['after']:.3f}"
        yield f"The one that suffers most is {name}, {fall}."


def _change(fall: float) -> str:
    return f"{round(-fall, 2) + 0:+.2f}"

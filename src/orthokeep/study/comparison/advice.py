"""Which method to use, chosen on the validation images."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from rich.filesize import decimal

from orthokeep.study.comparison import catalogue
from orthokeep.study.comparison.results import MethodResult, Recommendation

# Tuning flatters a method's validation score, and has to be done again for every new class.
_WORTH_TUNING = 0.01


def choose(methods: Mapping[str, MethodResult], budget: int, before: float) -> str | None:
    """The best memory within the budget, if its validation F1 beats the one `before` learning."""
    merits = {
        name: one["validation_f1"] + (_WORTH_TUNING if name == "auto" else 0)
        for name, one in methods.items()
        if name in catalogue.MEMORIES
        and (one["cost"] and one["cost"]["bytes"] <= budget)
        and (one["validation_f1"] and one["validation_f1"] > before)
    }
    return max(merits, key=merits.__getitem__, default=None)


def recommend(
    chosen: str | None,
    methods: Mapping[str, MethodResult],
    budget: int,
    model: Path,
    unlearned: float,
) -> Recommendation:
    if chosen is None:
        text = f"No memory that was compared both fits in {decimal(budget)} and improves the model."
        return {"method": None, "text": text + _rivals(methods, unlearned), "command": None}
    best = methods[chosen]
    before = best["curve"][0]["f1"]
    size = decimal(best["cost"]["bytes"] if best["cost"] else 0)
    text = (
        f"Within {decimal(budget)}, use {chosen}: {catalogue.describe(chosen)}. With {size} of "
        f"memory and no old image, it takes F1 from {before:.3f} to {best['f1']:.3f}."
    )
    command = ["orthokeep", "learn", str(model), "NEW_DATA", "--out", f"learned{model.suffix}"]
    text += _rivals(methods, best["validation_f1"] or 0.0)
    return {"method": chosen, "text": text, "command": shlex.join(command)}


def _rivals(methods: Mapping[str, MethodResult], bar: float) -> str:
    ahead = [
        f"{name} ({one['f1']:.3f}, in {decimal(one['cost']['bytes'])})"
        for name, one in methods.items()
        if one["cost"] and (one["validation_f1"] or 0) > bar + _WORTH_TUNING
    ]
    text = f" Better on the validation images were {', '.join(ahead)}." if ahead else ""
    if retrained := methods.get("retrain"):
        text += f" Retraining, with all the old images, reaches {retrained['f1']:.3f}."
    return text

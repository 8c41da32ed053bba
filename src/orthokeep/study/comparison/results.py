"""What a comparison found, as `results.json` and the CSV files hold it."""

import json
from pathlib import Path
from typing import TypedDict

from orthokeep.io.files import write_text
from orthokeep.io.tables import write_table
from orthokeep.study.comparison.costs import Cost
from orthokeep.study.comparison.methods import Knobs
from orthokeep.study.comparison.runs import Outcome, Point, Run

VERSION = 1


class MethodResult(Outcome, Run):
    settings: Knobs
    validation_f1: float | None
    cost: Cost | None  # None for retraining


class Recommendation(TypedDict):
    method: str | None  # None if no memory that was compared fits the budget and gains
    text: str
    command: str | None


class Results(TypedDict):
    version: int
    data: str
    new: str
    stream: str
    backbone: str
    budget: int
    images: dict[str, int]  # old, stream, validation, test
    before: Point
    methods: dict[str, MethodResult]
    recommendation: Recommendation


def write_tables(results: Results, out: Path) -> None:
    write_text(out / "results.json", json.dumps(results, indent=1))
    columns = [*Outcome.__annotations__, "validation_f1", *Cost.__annotations__]
    merged = {name: {**one, **(one["cost"] or {})} for name, one in results["methods"].items()}
    rows = ([name, *map(one.get, columns)] for name, one in merged.items())
    write_table(out / "summary.csv", ["method", *columns], rows)
    write_table(
        out / "curves.csv",
        ["method", "images", "class", "precision", "recall", "f1"],
        (
            [method, point["images"], name, *scores.values()]
            for method, one in results["methods"].items()
            for point in one["curve"]
            for name, scores in point["classes"].items()
        ),
    )

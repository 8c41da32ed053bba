"""What a comparison found, as `results.json` and the CSV files hold it."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

from orthokeep.files import replacing, write_text
from orthokeep.study.costs import Cost
from orthokeep.study.learners import Knobs
from orthokeep.study.runs import Outcome, Point, Run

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
    _write_csv(out / "summary.csv", ["method", *columns], rows)
    _write_csv(
        out / "curves.csv",
        ["method", "images", "class", "precision", "recall", "f1"],
        (
            [method, point["images"], _as_text(name), *scores.values()]
            for method, one in results["methods"].items()
            for point in one["curve"]
            for name, scores in point["classes"].items()
        ),
    )


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a class name for a formula."""
    return f"'{name}" if name.startswith(tuple("=+-@")) else name


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        replacing(path) as temporary,
        temporary.open("w", newline="", encoding="utf-8-sig") as file,
    ):
        csv.writer(file).writerows([header, *rows])

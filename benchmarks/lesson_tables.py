"""The tables of `lessons.py`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from common import print_table, spread
from lesson_cases import JOINED, Case


def print_tables(folder: Path, cases: Mapping[str, Case]) -> None:
    def runs(name: str, part: str) -> list[dict]:
        names = cases if name == "all" else [name]
        paths = (path for one in names for path in sorted((folder / one).glob(f"{part}.json")))
        return [json.loads(path.read_text()) for path in paths]

    print_table(
        ["data", "lessons", "estimate less test F1", "within 0.1", "within the range", "any doubt"],
        ([name, *_of_sound(own)] for name in (*cases, "all") if (own := runs(name, "sound/*"))),
    )
    print_table(
        ["data", "classes", "devices", "one device", "in turn", "merged"],
        (
            [
                name,
                *kind.split("-"),
                *(_f1(own, key) for key in ("one device", "in turn", "merged")),
            ]
            for name in cases
            for kind in ("same-2", "same-10", "different-2")
            if (own := runs(name, f"merge/{kind}/*"))
        ),
    )
    print_table(
        ["data", "change", "trained that way", "edited"],
        (
            [name, change, *(_f1(own, key, names) for key in ("trained", "edited"))]
            for name, case in cases.items()
            for change, part, names in (
                ("merged", "joined", [JOINED]),
                ("split", "split/*", case.pair),
            )
            if (own := runs(name, part))
        ),
    )


def _of_sound(runs: Sequence[dict]) -> Iterator[object]:
    pairs = [(own, run["test"][n]) for run in runs for n, own in run["review"]["quality"].items()]
    yield len(runs)
    yield spread((own["f1"] - test for own, test in pairs if own), 2)
    yield sum(bool(own) and abs(own["f1"] - test) <= 0.1 for own, test in pairs)
    yield sum(bool(own) and own["low"] <= test <= own["high"] for own, test in pairs)
    yield sum(bool(run["review"]["doubts"]) for run in runs)


def _f1(runs: Sequence[dict], key: str, names: Sequence[str] = ()) -> str:
    return spread(fmean(run[key][name] for name in names or run[key]) for run in runs)

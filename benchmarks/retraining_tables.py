"""The tables of `retraining.py`, from whatever results it has so far."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from common import print_table, spread

_LEAST_GAP = 0.05


def print_tables(folder: Path) -> None:
    def read(pattern: str) -> list[dict]:
        return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{pattern}.json"))]

    rows, closed = [], defaultdict(list)
    for name in sorted(path.name for path in folder.glob("[1-7] *")):
        parts = [read(f"{name}/{part}") for part in ("before", "learn/*", "retrained")]
        if not all(parts):
            continue
        (before,), lessons, (retrained,) = parts
        if (gap := retrained["f1"] - before["f1"]) < _LEAST_GAP:
            result = spread(one["f1"] - retrained["f1"] for one in lessons) + " F1"
        else:
            shares = [100 * (one["f1"] - before["f1"]) / gap for one in lessons]
            result = spread(shares, 0) + "%"
            closed[name[0]].append(fmean(shares))
        f1 = (spread(one["f1"] for one in part) for part in parts)
        change = spread(one["old_task"] - before["old_task"] for one in lessons)
        rows.append([name, len(lessons), *f1, result, change])
    header = ["draws", "before", "`learn`", "retrained", "gap closed", "change on the old task"]
    print_table(["scenario", *header], rows)
    if closed:
        mean = fmean(map(fmean, closed.values()))
        print(f"\nThe mean over the numbered scenarios is {mean:.0f}%.")
    _totals(read("totals/*"))
    _long_stream(read("long stream/*"))


def _totals(runs: list[dict]) -> None:
    def row(key: str) -> list[str]:
        own = [run[key] for run in runs]
        return [key, spread(r["f1"] for r in own), spread(r["classes"]["metal"] for r in own)]

    if runs:
        print_table([f"{len(runs)} draws, from", "F1", "F1 of metal"], map(row, runs[0]))


def _long_stream(seeds: list[dict]) -> None:
    if not seeds:
        return
    counts = list(seeds[0]["curve"])
    f1 = [spread(seed["curve"][count] for seed in seeds) for count in counts]
    print_table(["frames", *counts], [["F1", *f1]])
    falls = (100 * (max(seed["curve"].values()) - seed["curve"][counts[-1]]) for seed in seeds)
    growth = (seed["ram"][counts[-1]] / seed["ram"]["300"] for seed in seeds)
    print(f"\nIt ends {spread(falls, 2)} points below its peak.")
    print(f"RAM at the end is {spread(growth)} times that after 300 frames.")

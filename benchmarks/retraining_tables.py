"""The tables of `retraining.py`, from whatever results it has so far."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from common import print_table, spread

_LEAST_GAP = 0.05

Run = dict[str, dict]  # by part: before, learn, retrained


def _read(folder: Path) -> dict[str, dict]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def print_tables(folder: Path) -> None:
    runs: dict[str, list[Run]] = defaultdict(list)
    for path in sorted(folder.glob("[1-7] */*/retrained.json")):
        runs[path.parent.parent.name].append(_read(path.parent))
    if runs:
        _gaps(runs)
        _curves(runs)
        _guard(runs)
    _long_stream([json.loads(path.read_text()) for path in sorted(folder.glob("8 */*/learn.json"))])


def _stability(run: Run, part: str) -> float:
    return 1 - (run["before"]["old_task"] - run[part]["old_task"])


def _gaps(runs: dict[str, list[Run]]) -> None:
    rows, closed = [], defaultdict(list)
    for name, seeds in runs.items():
        f1 = [[run[part]["f1"] for run in seeds] for part in ("before", "learn", "retrained")]
        if fmean(f1[2]) - fmean(f1[0]) < _LEAST_GAP:
            gap = spread(after - bound for _, after, bound in zip(*f1, strict=True)) + " F1"
        else:
            shares = [100 * (a - b) / (r - b) for b, a, r in zip(*f1, strict=True)]
            gap = spread(shares, 0) + "%"
            closed[name[0]].append(fmean(shares))
        kept = (spread(_stability(run, part) for run in seeds) for part in ("learn", "retrained"))
        rows.append([name, len(seeds), *map(spread, f1), gap, *kept])
    header = ["seeds", "before", "`learn`", "retrained", "gap closed", "stability", "retrained's"]
    print_table(["scenario", *header], rows)
    if closed:
        print(
            f"\nThe mean over the numbered scenarios is {fmean(map(fmean, closed.values())):.0f}%."
        )
    largest = max(run["learn"]["bytes"] for seeds in runs.values() for run in seeds)
    print(f"The largest memory has {largest:,} bytes.")


def _curves(runs: dict[str, list[Run]]) -> None:
    rows = []
    for name, seeds in runs.items():
        if seeds[0]["learn"]["curve"]:
            ends = [run["learn"]["classes"]["can"] for run in seeds]
            curves = [run["learn"]["curve"] for run in seeds]
            points = [
                [curve.get(count, end) for curve, end in zip(curves, ends, strict=True)]
                for count in ("5", "15", "30", "150", "all")
            ]
            rows.append([name, *map(spread, points), f"{fmean(points[2]) / fmean(ends):.0%}"])
    print_table(["F1 of cans after", "5", "15", "30", "150", "all", "30, as a share"], rows)


def _guard(runs: dict[str, list[Run]]) -> None:
    errors = [
        abs(1 - _stability(run, "learn") - run["learn"]["estimate"]["forgetting"])
        for seeds in runs.values()
        for run in seeds
    ]
    print(f"\nThe estimated fall is off by {fmean(errors):.3f}, and at most by {max(errors):.3f}.")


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

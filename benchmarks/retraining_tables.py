"""The tables and the figure of `retraining.py`, from whatever results it has so far."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import correlation, fmean

from common import print_table, spread
from matplotlib.figure import Figure

BASELINES = {"sgd": "tuned SGD", "output": "new output", "replay": "replay"}
_LEAST_GAP = 0.05

Run = dict[str, dict]  # by part: before, learn, the baselines, retrained


def _read(folder: Path) -> dict[str, dict]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def print_tables(folder: Path) -> None:
    runs: dict[str, list[Run]] = defaultdict(list)
    for path in sorted(folder.glob("[1-7] */*/retrained.json")):
        runs[path.parent.parent.name].append(_read(path.parent))
    if runs:
        _gaps(runs)
        _baselines(runs)
        _curves(runs)
        _guard(runs, folder.parent / "guard.png")
    _long_stream([json.loads(path.read_text()) for path in sorted(folder.glob("8 */*/learn.json"))])
    _ablation({path.name: _read(path) for path in sorted(folder.glob("ablation/*"))})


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


def _baselines(runs: dict[str, list[Run]]) -> None:
    print_table(
        ["scenario", "`learn`", *BASELINES.values()],
        (
            [name, *(spread(run[part]["f1"] for run in seeds) for part in ("learn", *BASELINES))]
            for name, seeds in runs.items()
        ),
    )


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


def _guard(runs: dict[str, list[Run]], picture: Path) -> None:
    rows, figure = [], Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for label, parts in {"the baselines": [*BASELINES], "learn": ["learn"]}.items():
        pairs = [(run, part) for seeds in runs.values() for run in seeds for part in parts]
        real = [1 - _stability(run, part) for run, part in pairs]
        likely, moved = (
            [run[part]["estimate"][key] for run, part in pairs] for key in ("forgetting", "moved")
        )
        if len(set(likely)) < 2:
            continue
        errors = [abs(a - b) for a, b in zip(real, likely, strict=True)]
        fits = (f"{correlation(real, values):.2f}" for values in (likely, moved))
        means = (f"{value:.3f}" for value in (fmean(real), fmean(errors), max(errors)))
        rows.append([label, len(real), *means, *fits])
        for panel, values in zip(panels, (likely, moved), strict=True):
            panel.scatter(values, real, 14, alpha=0.7, label=label)
    panels[0].plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    panels[0].set(xlabel="estimated fall in old-class F1", ylabel="measured fall")
    panels[1].set(xlabel="movement of the locator's layers")
    for panel in panels:
        panel.set_xscale("symlog", linthresh=0.05)
        panel.set_yscale("symlog", linthresh=0.05)
        panel.set_yticks([0, 0.02, 0.05, 0.2, 1], ["0", "0.02", "0.05", "0.2", "1"])
        panel.set_xticks([0, 0.02, 0.05, 0.2, 1], ["0", "0.02", "0.05", "0.2", "1"])
        panel.set(xlim=(-0.01, 1.5), ylim=(-0.03, 1.5))
    panels[0].legend()
    figure.savefig(picture, dpi=100)
    header = ["runs", "mean fall", "mean error", "largest error", "correlation", "of the movement"]
    print_table(["", *header], rows)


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


def _ablation(scenarios: dict[str, dict[str, dict]]) -> None:
    variants = sorted({variant for found in scenarios.values() for variant in found})
    cell = "{early:.3f}, {f1:.3f}, {old_task:.3f}".format_map
    rows = (
        [variant, *(cell(one[variant]) if variant in one else "" for one in scenarios.values())]
        for variant in variants
    )
    if scenarios:
        print_table(["F1 after 15 images, at the end, and on the old task", *scenarios], rows)

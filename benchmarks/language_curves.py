"""The tables and the picture of `language.py`."""

import math
from itertools import pairwise
from pathlib import Path

import numpy as np
from common import print_table, spread
from matplotlib.figure import Figure

Scores = dict[str, float]  # the loss on the "new" and the "old" text
Runs = dict[str, dict[float, list[Scores]]]  # by method, knob and seed


def _changes(before: Scores, by_knob: dict[float, list[Scores]]) -> np.ndarray:
    """(knobs, seeds, 2): the fall of the new text's loss, and the rise of the old one's."""
    return np.array(
        [
            [(before["new"] - one["new"], one["old"] - before["old"]) for one in runs]
            for runs in by_knob.values()
        ]
    )


def _least_rise(curve: np.ndarray, gain: float) -> float:
    """With which the lines between a curve's points reach that gain. The curve starts untrained."""
    points = [np.zeros(2), *curve[curve[:, 0].argsort()]]
    rises = [rise for own, rise in points if own >= gain]
    for (low, first), (high, second) in pairwise(points):
        if low < gain <= high:
            rises.append(first + (second - first) * (gain - low) / (high - low))
    return min(rises, default=math.nan)


def print_tables(before: Scores, runs: Runs) -> None:
    rows = [["before", "", *(f"{math.exp(before[kind]):.1f}" for kind in ("new", "old"))]]
    for method, by_knob in runs.items():
        for knob, own in by_knob.items():
            cells = (spread((math.exp(one[kind]) for one in own), 1) for kind in ("new", "old"))
            rows.append([method, f"{knob:g}", *cells])
    print_table(["method", "knob", "perplexity, new text", "old text"], rows)

    changes = {method: _changes(before, by_knob) for method, by_knob in runs.items()}
    common = min(own[..., 0].max(0).min() for own in changes.values())
    gains, rows = [share * common for share in (0.6, 0.8, 1.0)], []
    for method, own in changes.items():
        by_seed = own.transpose(1, 0, 2)
        rows.append([method, *(spread(_least_rise(c, gain) for c in by_seed) for gain in gains)])
    print_table(
        ["rise of the old loss, where the new one falls by", *(f"{g:.2f}" for g in gains)], rows
    )


def draw(before: Scores, runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for method, by_knob in runs.items():
        changes = _changes(before, by_knob)
        (gain, rise), (across, up) = changes.mean(1).T, changes.std(1).T
        axes.errorbar(gain, rise, up, across, marker="o", label=method.strip("`"))
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.set(
        xlabel="learning: fall of the loss on the new text, nats a token",
        ylabel="forgetting: rise of the loss on the old text",
    )
    axes.legend()
    figure.savefig(path, dpi=110)

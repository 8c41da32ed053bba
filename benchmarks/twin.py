"""The twin on a line that it did not simulate, by that line's own scorer.

The settings were chosen on the seeds from 101 on.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.bench import Bench
from benchmarks.tables import spread, table
from orthokeep.twin.run import shifts, summary
from orthokeep.twin.run.logbook import Logbook
from orthokeep.twin.run.totals import Totals

FAULT_AT = 1800  # seconds, of a run of 3,600
_SHARES = ("materials_in_band", "hour", "advice_worst_in_second_half")


def scored(bench: Bench, folder: Path, case: dict) -> dict:
    """The scorer's own figures, and the scales that were flagged."""
    sys.path.insert(0, str(line := bench.inputs / "line"))
    sys.dont_write_bytecode = True
    import_module("sim").run(name := f"{folder}/run", **case)
    with patch.object(shifts, "report_page", return_value="") as report:
        plant, quality = line / "plant-datasheet.toml", f"{name}-quality.csv"
        score = import_module("score").score(plant, name, folder / "out", quality)
    book, totals = report.call_args.args
    named = [n for n in book.statuses if any("scale" in s.flagged for s in book.advised(n))]
    return score | {"named": named, "hour": _in_band(book, totals, np.load(f"{name}-truth.npz"))}


def _in_band(book: Logbook, totals: Totals, truth: Mapping[str, np.ndarray]) -> float:
    """The share of the hour's tonnes of each stream and material, outside the logger's outage."""
    sim, hits = import_module("sim"), []
    seconds = sim.LOG * np.arange(len(truth["time"]))
    logged = sum((start <= seconds) & (seconds < end) for start, end in book.runs())
    for stream in import_module("score").STREAMS:
        true = dict(zip(sim.MATS, sim.LOG * logged @ truth[stream], strict=True))
        for name, *band in zip(totals.materials, *totals[stream][:2], strict=False):
            low, high = summary.band_of(*band)
            hits.append(low <= true[name] <= high)
    return float(np.mean(hits))


def tables(bench: Bench) -> dict[str, str]:
    scales = ("feed", "c_mid", "c_nir", "pet", "residue", "c_ret", "over", "steel")
    cases = {
        "no fault": [{"seed": seed} for seed in (1, 2, 3)],
        "a scale drifts by 15%": [
            {
                "seed": 1 + n % 3,
                "drift": FAULT_AT,
                "ramp": 1200,
                "scale": scale,
                "gain": 0.15 * (-1) ** n,
            }
            for n, scale in enumerate(scales)
        ],
    }
    rows = []
    for title, own in cases.items():
        runs = [bench.result(scored, case) | case for case in own]
        right = sum(one.get("scale") in one["named"] for one in runs)
        rows.append(
            [
                title,
                len(runs),
                spread((one["twin"] / one["least_squares"] for one in runs), 2),
                *(spread((100 * one[key] for one in runs), 0) for key in _SHARES),
                right if "scale" in own[0] else "",
                sum(len(one["named"]) for one in runs) - right,
            ]
        )
    header = [
        "case",
        "runs",
        "error",
        "in band, %",
        "tonnes in band, %",
        "advice, %",
        "faults named",
        "false alarms",
    ]
    return {"twin": table(header, rows)}

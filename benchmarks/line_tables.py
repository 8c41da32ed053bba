"""The tables of `line.py`, from as much as it has finished."""

import json
from pathlib import Path
from statistics import fmean, median

from common import print_table, spread

FAULT_AT = 1800  # seconds, of a run of 3,600


def print_tables(folder: Path) -> None:
    def read(pattern: str) -> list[dict]:
        return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{pattern}.json"))]

    scales = sorted(path.name for path in folder.glob("step/*"))
    kinds = {"no fault": read("sound/*"), "the feed stops": read("stop/*")}
    kinds |= {f"a scale {kind}s": read(f"{kind}/*/*/*") for kind in ("step", "drift")}
    print_table(
        [
            "case",
            "runs",
            "error over least squares'",
            "its worst",
            "in band",
            "least flow",
            "advice",
            "its worst",
        ],
        (_accuracy(title, runs) for title, runs in kinds.items() if runs),
    )
    print_table(
        [
            "scale",
            "fault",
            "error",
            "named",
            "in 15 min",
            "minutes",
            "gain to 5 points",
            "else listed",
            "wrong",
        ],
        (
            _naming(scale, kind, runs)
            for scale in scales
            for kind in ("step", "drift")
            if (runs := read(f"{kind}/{scale}/*/*"))
        ),
    )
    sound = kinds["no fault"] + kinds["the feed stops"]
    print("\nFlags with no fault:", sum(len(one["flagged"]) for one in sound))
    print("Models flagged:", sum(len(one["models"]) for runs in kinds.values() for one in runs))
    if fits := read("fit/*"):
        errors = {
            k: [abs(100 * one["purity_errors"][k]) for one in fits]
            for k in fits[0]["purity_errors"]
        }
        print(
            "Fit, error in purity:",
            {k: f"{spread(own, 1)}, worst {max(own):.1f}" for k, own in errors.items()},
        )
        print("Fit:", _accuracy("", fits), spread((one["fit_seconds"] for one in fits), 0), "s")
    print("Speed:", *read("speed"))


def _ratios(runs: list[dict]) -> list[float]:
    return [one["twin"] / one["least_squares"] for one in runs]


def _accuracy(title: str, runs: list[dict]) -> list[object]:
    advice = [100 * one["advice_worst_in_second_half"] for one in runs]
    return [
        title,
        len(runs),
        spread(_ratios(runs), 2),
        f"{max(_ratios(runs)):.2f}",
        f"{spread((100 * one['materials_in_band'] for one in runs), 1)}%",
        min(one["least_flow"] for one in runs),
        f"{spread(advice, 0)}%",
        f"{min(advice):.0f}%",
    ]


def _naming(scale: str, kind: str, runs: list[dict]) -> list[object]:
    named = [(one, one["named"][scale]) for one in runs if scale in one["named"]]
    minutes = [(own["time"] - FAULT_AT) / 60 for _, own in named]
    errors = [
        abs(own["gain"] - 1 - one["gain"] * min((own["time"] - FAULT_AT) / one["ramp"], 1))
        for one, own in named
    ]
    unnamed = [one for one in runs if scale not in one["named"]]
    return [
        scale,
        kind,
        f"{fmean(_ratios(runs)):.2f}",
        f"{len(named)} of {len(runs)}",
        sum(one <= 15 for one in minutes),
        f"{median(minutes):.0f}" if minutes else "",
        sum(one <= 0.05 for one in errors),
        sum(f"{scale}.scale" in one["to_check"] + one["blind"] for one in unnamed),
        sum(len(one["named"].keys() - {scale}) for one in runs),
    ]

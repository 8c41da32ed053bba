"""The tables of `edge.py`, from as much as it has finished."""

import json
from pathlib import Path

from common import print_table, spread
from edge_cases import NEW

KINDS = ("torch", "onnx", "int8")
_TITLES = ["PyTorch", "ONNX", "ONNX, `--int8`"]


def print_tables(folder: Path) -> None:
    def read(pattern: str) -> list[dict]:
        return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{pattern}.json"))]

    def cell(pattern: str, key: str, digits: int = 3) -> str:
        return spread((one[key] for one in runs), digits) if (runs := read(pattern)) else ""

    rows = []
    for name, new in NEW.items():
        for title, when, key in (
            ("old classes, before", "before", "old"),
            ("old classes, after", "[0-9]*", "old"),
            (new, "[0-9]*", "new"),
        ):
            all_draws = (cell(f"f1/{name}/{when}/{kind}", key) for kind in ("torch", "int8"))
            first = [cell(f"f1/{name}/0/{kind}", key) for kind in ("torch", "onnx")]
            rows.append([f"`{name}`", title, *all_draws, " / ".join(first) * (when != "before")])
    print_table(["data", "F1 of", *_TITLES[::2], "first draw: PyTorch / ONNX"], rows)

    rows = []
    for key, title in (("start", "first detection, s"), ("learn", "`learn`, s")):
        for name in NEW:
            for one in read(f"time/{name}"):
                rows.append([title, f"`{name}`", *_with_ratios([one[key][k] for k in KINDS]), ""])
    for name in NEW:
        for one in read(f"time/{name}"):
            rates = _with_ratios([1 / one["frame"][kind] for kind in (*KINDS, "yolo11n")])
            rows.append(["frames a second", f"`{name}`", *rates])
    print_table(["measure", "data", *_TITLES, "YOLO11n"], rows)

    print_table(
        ["peak RAM of `learn`, MB", *_TITLES],
        (
            [f"{n:,} images", *(cell(f"ram/{n}/{k}", "megabytes", 0) for k in KINDS)]
            for n in (150, 1500)
        ),
    )
    print(f"\nInstalled, in MB: {cell('size', 'megabytes', 0)}")


def _with_ratios(values: list[float]) -> list[str]:
    return [f"{values[0]:.1f}", *(f"{one:.1f} ({one / values[0]:.2f}×)" for one in values[1:])]

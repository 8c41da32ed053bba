"""The tables of `real_scenes.py`, from as much as it has finished."""

import json
from pathlib import Path
from statistics import fmean

from common import print_table, spread
from real_cases import CASES

_SCORES = ("f1", "map50", "map75", "map")


def print_tables(folder: Path) -> None:
    def read(pattern: str) -> list[dict]:
        return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{pattern}.json"))]

    rows = []
    for name in (name for name, case in CASES.items() if not case.new):
        kinds = {"`train`": f"train/{name}/*", "`train --quick`": f"quick/{name}"}
        kinds |= {rival: f"rival/{name}/{rival}" for rival in ("yolo11n", "resnet18")}
        for kind, pattern in kinds.items():
            if runs := read(pattern):
                rows.append([name, kind, len(runs), *(spread(r[k] for r in runs) for k in _SCORES)])
    print_table(["data", "model", "runs", "F1", "mAP50", "mAP75", "mAP"], rows)

    gaps, curves = [], []
    for name, (whole, new) in ((name, case) for name, case in CASES.items() if case.new):
        before, after, retrained = map(
            read, (f"train/{name}/*", f"learn/{name}/all/*", f"train/{whole}/*")
        )
        if before and after and retrained:
            start, goal = before[0]["f1"], fmean(one["f1"] for one in retrained)
            gaps.append(
                [
                    new,
                    *(spread(one["f1"] for one in runs) for runs in (before, after, retrained)),
                    spread((100 * (one["f1"] - start) / (goal - start) for one in after), 0) + "%",
                    *(spread(one["classes"][new] for one in runs) for runs in (after, retrained)),
                    *(spread(_old(one, new) for one in runs) for runs in (before, after)),
                ]
            )
        few = [[one["classes"][new] for one in read(f"learn/{name}/{n}/*")] for n in (5, 15, 100)]
        if all(few):
            shares = (f"{fmean(own) / fmean(few[-1]):.0%}" for own in few[:2])
            curves.append([new, *map(spread, few), *shares])
    header = ["new class", "before", "`learn`", "retrained", "gap closed"]
    header += ["new class, `learn`", "retrained", "old classes, before", "after"]
    print_table(header, gaps)
    print_table(["new class", "5 photos", "15", "100", "5, as a share", "15, as a share"], curves)


def _old(scores: dict, new: str) -> float:
    return fmean(f1 for name, f1 in scores["classes"].items() if name != new)

"""Lessons for a COCO-trained YOLO11n, beside Ultralytics' fine-tuning. See docs/results.md.

    OMP_NUM_THREADS=1 python benchmarks/yolo.py DATA COCO.pt BELT.pt WORK

DATA holds `ppe`, `real-belt` and `coco-sample`. BELT.pt is COCO.pt, fine-tuned on the frames of
`real-belt` that show no metal. It resumes from what WORK holds, and copies of it may share WORK.
"""

import argparse
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

from common import SEEDS, print_table, spread
from yolo_cases import CASES, IN_A_ROW, frame_cost

from orthokeep import vision
from orthokeep.core.memory.memory import blank, header_of
from orthokeep.study.comparison.journal import Journal

METHODS = ("before", "learn", "learn-old", "fine-tuning")
ROWS = ("in-a-row", "two", "unprotected", "merged")  # of five lessons, and of the first two
COLUMNS = ("ap", "others", "false", "false here", "kept", "frame", "seconds", "GB")
FINE_TUNING = """
import sys; from ultralytics import YOLO
base, data, size, work = sys.argv[1:]
YOLO(base).train(data=data, imgsz=int(size), epochs=30, batch=8, nbs=8, val=False, plots=False,
                 amp=False, workers=0, cache=True, project=work, name="run", exist_ok=True)
"""


def measured(*command: object) -> dict[str, float]:
    """Its CPU time and its peak RAM."""
    child = subprocess.Popen([sys.executable, *map(str, command)], stdout=sys.stderr)
    _, status, used = os.wait4(child.pid, 0)
    assert status == 0
    return {"seconds": used.ru_utime + used.ru_stime, "GB": used.ru_maxrss * 1024 / 1e9}


def taught(name: str, method: str, draw: int, options: argparse.Namespace) -> dict[str, float]:
    case, folder = CASES[name], options.work / f"{name}-{draw}"
    base, data = getattr(options, case.base), case.lesson(options.data, folder / "data", draw)
    if method == "fine-tuning":
        cost = measured("-c", FINE_TUNING, base, data / "data.yaml", case.size, folder.resolve())
        (folder / "run/weights/last.pt").replace(folder / f"{method}.pt")
        return cost
    more = [word for one in case.absent for word in ("--absent", one)]
    more += ["--old", options.data / "coco-sample/train/images"] if method == "learn-old" else []
    more += ["--image-size", case.size, "--seed", draw, "--out", folder / f"{method}.pt"]
    return measured("-m", "orthokeep", "learn", base, data, *more)


def run(name: str, method: str, draw: int, options: argparse.Namespace) -> dict[str, float]:
    case, folder = CASES[name], options.work / f"{name}-{draw}"
    if method == "before":
        return case.scores(getattr(options, case.base), options.data, options.split)
    cost = Journal(folder, {}).once(method, partial(taught, name, method, draw, options))
    frame = frame_cost(model := folder / f"{method}.pt", getattr(options, case.base), case.size)
    return case.scores(model, options.data, options.split) | cost | {"frame": frame}


def several(kind: str, options: argparse.Namespace) -> dict[str, list[float]]:
    """Each class's AP when it was taught, and at the end. `unprotected` empties the memory."""
    warnings.simplefilter("ignore")
    folder, scores, pupils = options.work / "several", {}, []
    for name, case in [*IN_A_ROW.items()][: None if kind == "in-a-row" else 2]:
        apart = kind == "merged" or not pupils
        model = vision.load_model(options.coco if apart else pupils[-1])
        if model.memory and kind == "unprotected":
            settings, names = header_of(model.memory).settings, model.adapter.learning_weights()
            model = replace(model, memory=blank(settings, names))
        way = "alone" if apart else "in-a-row" if kind == "two" else kind
        pupils.append(out := folder / f"{way}-{name}.pt")
        if not out.exists():
            vision.learn(model, case.lesson(options.data, folder / name, 0), out, image_size=320)
        scores[name] = [case.average_precision(out, options.data, options.split)]
    if kind == "merged":
        vision.merge(options.coco, pupils, out := folder / "merged.pt")
    for name, own in scores.items():
        own.append(IN_A_ROW[name].average_precision(out, options.data, options.split))
    return scores | {"frame": [frame_cost(one, options.coco, 320) for one in (pupils[0], out)]}


def report(journal: Journal) -> None:
    rows = []
    for name in CASES:
        for method in METHODS:
            keys = (f"{name}-{method}-{draw}" for draw in SEEDS)
            if runs := [journal.once(key, dict) for key in keys if journal.has(key)]:
                cells = (spread((x[c] for x in runs), 2) if c in runs[0] else "" for c in COLUMNS)
                rows.append([name, method, len(runs), *cells])
    print_table(["case", "method", "draws", *COLUMNS], rows)
    rows = [
        [kind, name, *(f"{one:.2f}" for one in own)]
        for kind in filter(journal.has, ROWS)
        for name, own in journal.once(kind, dict).items()
    ]
    print_table(["lessons", "class", "when taught", "at the end"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "coco", "belt", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--cases", nargs="*", choices=[*CASES, *ROWS], default=[*CASES, *ROWS])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--draws", nargs="+", type=int, choices=SEEDS, default=SEEDS)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    options = parser.parse_args()
    journal = Journal(options.work / options.split, {})
    for draw in options.draws:
        for name in options.cases:
            if name in ROWS:
                journal.once(name, partial(several, name, options))
                continue
            for method in options.methods:
                unfit = {"fine-tuning": CASES[name].absent, "learn-old": CASES[name].base != "coco"}
                if not unfit.get(method) and not (draw and method == "before"):
                    key = f"{name}-{method}-{draw}"
                    journal.once(key, partial(run, name, method, draw, options))
    report(journal)


if __name__ == "__main__":
    main()

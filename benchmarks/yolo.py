"""Lessons for a YOLO11n, beside Ultralytics' fine-tuning. Its own `predict` scores both."""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from benchmarks.bench import Bench, command
from benchmarks.coco import average_precisions
from benchmarks.fine_tuning import fine_tune
from benchmarks.scenes import read, written
from benchmarks.tables import table
from orthokeep import vision
from orthokeep.core.memory.memory import blank, header_of
from orthokeep.vision.data import Sample
from orthokeep.vision.defaults import MAX_CLASS_FORGETTING
from orthokeep.vision.models.pytorch.adapter import learning_parameters

SIZE, EPOCHS, SURE = 320, 30, 0.25  # the last is Ultralytics' threshold
_ROUNDS = 40


class Case(NamedTuple):
    scene: str
    classes: tuple[str, ...] = ()  # that have labels
    photos: int = 100
    base: str = "yolo11n-coco.pt"  # or belt.pt, which knows this scene's other classes
    absent: tuple[str, ...] = ()


METAL, HELMET = Case("real-belt", ("metal",)), Case("ppe", ("helmet",))
CASES = {
    "helmets and vests": Case("ppe", ("helmet", "vest")),
    "metal": METAL,
    "metal, 10 photos": METAL._replace(photos=10),
    "a belt's own YOLO improves rigid plastic, 60 photos": Case(
        "real-belt", ("rigid_plastic",), 60, "belt.pt"
    ),
}
NO_BOOKS = Case("real-belt", photos=40, absent=("book", "cat", "cell phone", "laptop", "tv"))


def photos(bench: Bench, folder: Path, case: Case) -> Path:
    """Evenly spaced ones of the training split."""
    pool = [one.only(case.classes) for one in read(bench.data(case.scene), "train")]
    pool = [one for one in pool if one.names or case.absent]
    chosen = [pool[n * len(pool) // case.photos] for n in range(case.photos)]
    return written(folder / "data", chosen, case.classes or case.absent)


def taught(bench: Bench, folder: Path, case: Case, method: str) -> dict[str, float]:
    """A lesson that the guard refuses is forced, and marked."""
    base, out = bench.inputs / "yolo" / case.base, folder / "model.pt"
    if method == "before":
        return scores(bench, base, case)
    if method == "learn":
        absent = (word for name in case.absent for word in ("--absent", name))
        options = *absent, "--image-size", SIZE, "--force", "--json", "--out", out
        cost = command("learn", base, photos(bench, folder, case), *options)
        drops = json.loads(cost.output)["estimate"]["classes"].values()
        refused = max(drops, default=0) > MAX_CLASS_FORGETTING
    else:
        cost, refused = fine_tune(base, photos(bench, folder, case), out, SIZE, EPOCHS), False
    costs = {"seconds": cost.cpu_seconds, "GB": cost.gigabytes, "frame": frame_cost(out, base)}
    return scores(bench, out, case) | costs | {"refused": refused}


def second_lesson(bench: Bench, folder: Path, projected: bool) -> dict[str, float]:
    """Helmets after metal. Without the projection, the memory is emptied first."""
    model = vision.load_model(bench.folder(taught, METAL, "learn") / "model.pt")
    if not projected:
        settings = header_of(model.memory).settings
        model = replace(model, memory=blank(settings, learning_parameters(model.adapter)))
    vision.learn(model, photos(bench, folder, HELMET), out := folder / "model.pt", force=True)
    return {one.classes[0]: _here(bench, out, one)[1] for one in (METAL, HELMET)}


def scores(bench: Bench, model: Path, case: Case) -> dict[str, float]:
    named, (here, own, own50) = case.classes + case.absent, _here(bench, model, case)
    knows_the_scene = case.base == "belt.pt"
    old = read(bench.data(case.scene if knows_the_scene else "coco-sample"), "test")
    there = here if knows_the_scene else detections(model, old)
    theirs = {name: ap for name, (ap, _) in average_precisions(old, there).items()}
    others = fmean(ap for name, ap in theirs.items() if name not in named)
    if case.absent:
        return {"others": others, "false": _sure(here, named), "ap": fmean(map(theirs.get, named))}
    return {"others": others, "ap": own, "ap50": own50} | (
        {} if knows_the_scene else {"false": _sure(there, named)}
    )


def _here(bench: Bench, model: Path, case: Case) -> tuple[list[dict], float, float]:
    """The detections in the case's scene, and its classes' AP and AP50."""
    found = detections(model, scene := read(bench.data(case.scene), "test"))
    each = average_precisions(scene, found)
    return found, *(fmean([each[name][n] for name in case.classes] or [0]) for n in (0, 1))


def detections(path: Path, samples: Sequence[Sample]) -> list[dict]:
    from ultralytics import YOLO  # after `fine_tuning` has taken it offline

    model, found = YOLO(path, "detect"), []
    for index, sample in enumerate(samples):
        (result,) = model.predict(sample.image, imgsz=SIZE, conf=0.01, max_det=100, verbose=False)
        found += [
            {"image_id": index, "name": result.names[int(number)], "box": box, "score": score}
            for *box, score, number in result.boxes.data.tolist()
        ]
    return found


def _sure(found: list[dict], classes: Collection[str]) -> int:
    return sum(one["name"] in classes and one["score"] >= SURE for one in found)


@torch.no_grad()
def frame_cost(model: Path, original: Path) -> float:
    """The network's time over the original's. They take turns."""
    from ultralytics import YOLO

    networks = [YOLO(path).model.float().fuse(verbose=False).eval() for path in (model, original)]
    seconds = torch.zeros(_ROUNDS, 2)
    for row in seconds:
        for column, network in enumerate(networks):
            start = time.process_time()
            network(torch.rand(1, 3, SIZE, SIZE))
            row[column] = time.process_time() - start
    return float((seconds[:, 0] / seconds[:, 1]).median())


def tables(bench: Bench) -> dict[str, str]:
    columns = {
        "ap": ".1f",
        "others": ".1f",
        "false": "d",
        "frame": ".2f",
        "seconds": ".0f",
        "GB": ".1f",
    }
    rows = []
    for title, case in {**CASES, "no books, cats, phones, laptops or TVs": NO_BOOKS}.items():
        methods = ["before"] * (case.photos != 10) + ["learn"] + ["fine-tuning"] * (not case.absent)
        for method in methods:
            own = bench.result(taught, case, method)
            cells = (format(own[key], form) if key in own else "" for key, form in columns.items())
            label = "learn --force" if own.get("refused") else method
            rows.append([title if method == methods[0] else "", label, *cells])
    header = ["lesson", "model", "AP", "other classes", "false", "frame", "CPU seconds", "GB"]
    later = {"projected": True, "with the memory emptied": False}
    after = (
        [name, *(f"{ap:.1f}" for ap in bench.result(second_lesson, one).values())]
        for name, one in later.items()
    )
    return {
        "yolo": table(header, rows),
        "second lesson": table(["second lesson", "metal", "helmet"], after),
    }

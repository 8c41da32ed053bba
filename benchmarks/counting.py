"""Counting on belts whose objects are known, beside Ultralytics' trackers and supervision's line.

And the twin's whole loop, in which a camera learns a new material.
"""

import time
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np

from benchmarks.belts import DRIVES, Film, write
from benchmarks.bench import SEEDS, Bench
from benchmarks.fine_tuning import fine_tune
from benchmarks.scenes import BELT, read, written
from benchmarks.tables import spread, table
from orthokeep import study, vision
from orthokeep.plant import simulate
from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator.camera import Renderer
from orthokeep.plant.simulator.simulation import Plant
from orthokeep.study.demonstration.line import PLANT
from orthokeep.vision.counting.counter import Counter
from orthokeep.vision.counting.tracks import objects_in
from orthokeep.vision.data.images import open_image

SIZE, RATES, DIRECTIONS = 320, (2, 5, 10, 30), ("left", "right", "up", "down")
TRACKERS = ("bytetrack.yaml", "botsort.yaml")
FILMS = [
    Film(DIRECTIONS[(row + column) % 4], fps, drive)
    for row, fps in enumerate(RATES)
    for column, drive in enumerate(DRIVES)
]
SIMULATED = [Film("left", fps, drive) for fps, drive in zip(RATES, [*DRIVES] * 2, strict=False)]
_SCENES = 12


def simulators_yolo(bench: Bench, folder: Path) -> None:
    """It knows all the simulator's objects but cans."""
    simulate(folder / "belt", seconds=170, exclude=["can"], plant=PLANT, seed=100)
    data = written(folder / "data", read(folder / "belt", "train"))
    fine_tune(bench.inputs / "yolo/yolo11n-coco.pt", data, folder / "best.pt", SIZE, 10)


def real_scenes(bench: Bench, number: int) -> tuple[Path, list[np.ndarray], int]:
    """The model, the scenes, and the objects that it finds in them while they stand still."""
    path, samples = bench.inputs / "yolo/belt.pt", read(bench.data(BELT), "test")
    images = [open_image(one.image) for one in samples[number :: len(FILMS) + 5][:_SCENES]]
    found = (objects_in(one, (1, 1)) for one in vision.load_model(path)(images))
    return path, [*map(np.asarray, images)], sum(map(len, found))


def simulated_scenes(bench: Bench, number: int) -> tuple[Path, list[np.ndarray], int]:
    """The same, with the true number of objects."""
    layout = read_layout(PLANT)
    plant, renderer = Plant(layout, number), Renderer(layout.nodes["belt"].camera, number)
    objects = [one for _ in range(_SCENES) for one in plant.step().landed["belt"]]
    images = (renderer.frame(objects, second).image for second in range(-1, _SCENES + 1))
    scenes = [np.asarray(one.reduce(2)) for one in images]
    return bench.folder(simulators_yolo) / "best.pt", scenes, len(objects)


def counted(bench: Bench, folder: Path, real: bool, number: int) -> dict[str, object]:
    """Each way's total and CPU seconds, which include the decoding."""
    model, scenes, objects = (real_scenes if real else simulated_scenes)(bench, number)
    film = (FILMS if real else SIMULATED)[number]
    path, ours = write(folder / "belt.mp4", scenes, film), vision.load_model(model)
    ours(scenes[0])
    spent = {"see": 0.0, "_detect": 0.0}

    def timed(name: str) -> object:
        def call(*arguments: object, method: object = getattr(Counter, name)) -> object:
            start = time.process_time()
            result = method(*arguments)
            spent[name] += time.process_time() - start
            return result

        return patch.object(Counter, name, call)

    with timed("see"), timed("_detect"):
        start = time.process_time()
        total = sum(vision.count(ours, path)[-1]["totals"].values())
    result = {"ours": [total, time.process_time() - start]}
    result |= {name: _tracked(model, path, film, scenes[0], name) for name in TRACKERS}
    return result | {"objects": objects, "fps": film.fps, "added": spent["see"] / spent["_detect"]}


def _tracked(model: Path, path: Path, film: Film, scene: np.ndarray, tracker: str) -> list[float]:
    """A box's middle crosses the frame's, and what goes back is taken off."""
    import supervision as sv
    from ultralytics import YOLO

    yolo, (height, width) = YOLO(model), scene.shape[:2]
    yolo.predict(scene, imgsz=SIZE, verbose=False)
    across = (width / 2, 0, width / 2, height) if film.axis else (0, height / 2, width, height / 2)
    line = sv.LineZone(sv.Point(*across[:2]), sv.Point(*across[2:]), [sv.Position.CENTER])
    start, options = time.process_time(), {"imgsz": SIZE, "agnostic_nms": True, "verbose": False}
    for result in yolo.track(path, stream=True, tracker=tracker, **options):
        if result.boxes.id is not None:
            line.trigger(sv.Detections.from_ultralytics(result))
    return [abs(line.in_count - line.out_count), time.process_time() - start]


def loop(bench: Bench, folder: Path, yolo: bool, seed: int) -> list[float]:
    model = bench.folder(simulators_yolo) / "best.pt" if yolo else None
    (error,) = study.twin_demo(folder / "out", model=model, seed=seed)["errors"]
    return [error["before"] / error["flow"], error["after"] / error["flow"]]


def tables(bench: Bench) -> dict[str, str]:
    def row(title: str, runs: list[dict]) -> list[object]:
        def error(name: str) -> float:
            return fmean(abs(one[name][0] / one["objects"] - 1) for one in runs)

        best = min(TRACKERS, key=error)
        seconds = [sum(one[name][1] for one in runs) for name in ("ours", best)]
        totals = sum(one["objects"] for one in runs), sum(one["ours"][0] for one in runs)
        errors = (f"{error(name):.1%}" for name in ("ours", *TRACKERS))
        added = f"{fmean(one['added'] for one in runs) - 1:.0%}"
        return [title, *totals, *errors, added, f"{seconds[0] / seconds[1]:.2f}"]

    real = [bench.result(counted, True, number) for number in range(len(FILMS))]
    rows = [row(f"real, {n} fps", [one for one in real if one["fps"] == n]) for n in RATES]
    simulated = [bench.result(counted, False, number) for number in range(len(SIMULATED))]
    rows += [row("real, all", real), row("simulated, all", simulated)]
    header = ["belts", "objects", "counted", "error", "ByteTrack's", "BoT-SORT's", "added", "CPU"]
    loops = []
    for title, yolo in ("our tiny detector", False), ("YOLO11n", True):
        runs = [bench.result(loop, yolo, seed) for seed in SEEDS]
        before, after = (spread((100 * one[n] for one in runs), 0) for n in (0, 1))
        loops.append([title, before, after, spread((b / a for a, b in runs), 2)])
    return {
        "counting": table(header, rows),
        "camera loop": table(["camera", "error before, %", "after, %", "ratio"], loops),
    }

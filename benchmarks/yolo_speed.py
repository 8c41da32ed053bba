"""The `--speed` part of `yolo.py`: models of COCO's shape, at 640 pixels.

Their weights are random, which does not change the work that they take.
"""

import resource
import time
from pathlib import Path
from statistics import median

import torch
from common import print_table, timed_command
from subsets import write_dataset
from yolo_training import CASES, YOLO, splits

from orthokeep import vision

SIDE, IMAGES, ROUNDS = 640, 100, 40


def untrained(name: str, cache: Path) -> Path:
    model = YOLO(f"{name}.yaml")
    model.model.names = {index: f"class {index}" for index in range(80)}
    torch.save({"model": model.model, "train_args": {"imgsz": SIDE}}, cache / f"{name}.pt")
    return cache / f"{name}.pt"


def time_ratios(paths: list[Path], image: Path) -> list[float]:
    """Of Ultralytics' `predict`, over that of the first model. The models take turns."""
    models, rounds = [YOLO(path) for path in paths], []
    for _ in range(ROUNDS):
        rounds.append([])
        for model in models:
            start = time.perf_counter()
            model.predict(image, verbose=False)
            rounds[-1].append(time.perf_counter() - start)
    return [median(one[index] / one[0] for one in rounds) for index in range(1, len(models))]


def print_speed(data: Path, cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    samples = splits(CASES["ppe"], data)["train"]

    def lesson(name: str, images: int) -> Path:
        chosen = [sample for sample in samples if name in sample.names][:images]
        return write_dataset(cache / f"{name}-{images}", [name], train=chosen).parent

    helmets, base = lesson("helmet", IMAGES), untrained("yolo11n", cache)
    seconds = timed_command("learn", base, helmets, "--out", cache / "timed.pt")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print_table(
        ["`learn`", "minutes", "peak RAM, GB"], [["yolo11n", f"{seconds / 60:.1f}", f"{peak:.2f}"]]
    )

    rows = []
    for name in ("yolov8n", "yolo11n", "yolo26n"):
        paths = [untrained(name, cache)]
        for new in ("helmet", "vest", "person"):
            paths.append(cache / f"{name}-{new}.pt")
            vision.learn(paths[-2], lesson(new, 1), paths[-1])
        rows.append([name, *(f"{ratio:.3f}" for ratio in time_ratios(paths, samples[0].image))])
    print_table(["time of `predict` over the original's", "1 lesson", "2", "3"], rows)

"""The lessons of the YOLO benchmark, and their scores in Ultralytics' own `predict`."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from coco_scores import average_precisions, read
from subsets import write_dataset
from yolo_training import YOLO

from orthokeep.vision.data import Sample

SURE = 0.25  # Ultralytics' threshold
_ROUNDS = 40


@dataclass(frozen=True)
class Case:
    scene: str
    classes: tuple[str, ...] = ()  # that have labels
    absent: tuple[str, ...] = ()
    photos: int = 100
    base: str = "coco"  # or "belt", which knows this scene's other classes
    size: int = 320

    def lesson(self, data: Path, folder: Path, draw: int) -> Path:
        """Evenly spaced training photos. Each draw takes those next to the last draw's."""
        pool = [one.only(self.classes) for one in read(data / self.scene, "train")]
        pool = [one for one in pool if one.names or self.absent]
        places = (n * len(pool) // self.photos + draw for n in range(self.photos))
        chosen = [pool[place % len(pool)] for place in places]
        description = write_dataset(folder, self.classes or self.absent, train=chosen)
        if "val:" not in (text := description.read_text()):  # which Ultralytics insists on
            description.write_text(f"{text}val: train/images\n")
        return folder

    def scores(self, model: Path, data: Path, split: str) -> dict[str, float]:
        """The APs are in points."""
        named, scene = self.classes + self.absent, read(data / self.scene, split)
        here = detections(model, scene, self.size)
        old = scene if self.base == "belt" else read(data / "coco-sample", split)
        there = here if old is scene else detections(model, old, self.size)
        theirs = {name: own[0] for name, own in average_precisions(old, there).items()}
        scores = {"others": fmean(ap for name, ap in theirs.items() if name not in named)}
        if self.absent:
            kept = fmean(theirs[name] for name in self.absent)
            return scores | {"false here": _sure(here, named), "kept": kept}
        scores["ap"] = fmean(average_precisions(scene, here)[name][0] for name in named)
        return scores | ({} if old is scene else {"false": _sure(there, named)})

    def average_precision(self, model: Path, data: Path, split: str) -> float:
        scene = read(data / self.scene, split)
        each = average_precisions(scene, detections(model, scene, self.size))
        return fmean(each[name][0] for name in self.classes)


CASES = {
    "metal": Case("real-belt", ("metal",)),
    "ppe": Case("ppe", ("helmet", "vest")),
    "helmet-30": Case("ppe", ("helmet",), photos=30),
    "metal-10": Case("real-belt", ("metal",), photos=10),
    "own-metal": Case("real-belt", ("metal",), base="belt"),
    "own-improve": Case("real-belt", ("rigid_plastic",), photos=60, base="belt"),
    "no-books": Case("real-belt", absent=("book", "cat", "cell phone", "laptop", "tv"), photos=40),
    "metal-10-640": Case("real-belt", ("metal",), photos=10, size=640),
}
IN_A_ROW = {
    name: Case("ppe" if name in ("helmet", "vest") else "real-belt", (name,))
    for name in ("metal", "helmet", "cardboard", "vest", "soft_plastic")
}


def detections(path: Path, samples: Sequence[Sample], size: int) -> list[dict]:
    model, found = YOLO(path), []
    for index, sample in enumerate(samples):
        (result,) = model.predict(sample.image, imgsz=size, conf=0.01, max_det=100, verbose=False)
        found += [
            {"image_id": index, "name": result.names[int(number)], "box": box, "score": score}
            for *box, score, number in result.boxes.data.tolist()
        ]
    return found


def _sure(found: list[dict], classes: Collection[str]) -> int:
    return sum(one["name"] in classes and one["score"] >= SURE for one in found)


@torch.no_grad()
def frame_cost(model: Path, original: Path, size: int) -> float:
    """The network's time over the original's. They take turns."""
    networks = [YOLO(path).model.float().fuse(verbose=False).eval() for path in (model, original)]
    seconds = torch.zeros(_ROUNDS, 2)
    for row in seconds:
        for column, network in enumerate(networks):
            start = time.process_time()
            network(torch.rand(1, 3, size, size))
            row[column] = time.process_time() - start
    return float((seconds[:, 0] / seconds[:, 1]).median())

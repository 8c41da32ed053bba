"""A YOLO11n that was trained without one class learns it from 100 images.

    python benchmarks/yolo.py DATA --cache FOLDER
    python benchmarks/yolo.py DATA --cache FOLDER --speed

DATA holds `ppe` and `trashnet-boxes`. Ultralytics trains the base models and the baselines, and
scores every saved file. Whatever is finished stays in the cache, so a run can be resumed.
"""

import argparse
import json
import random
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from common import print_table, spread
from subsets import write_dataset
from torchvision.ops import box_iou
from yolo_speed import print_speed
from yolo_training import (
    CASES,
    YOLO,
    Case,
    base_model,
    old_names,
    retrained_model,
    splits,
    trained,
    whole_dataset,
)

from orthokeep import vision
from orthokeep.vision.data import Sample

NEW_IMAGES, OLD_PHOTOS, REPLAYED = 100, 100, 50
BACKBONE_LAYERS = 11
FINE_TUNING_RATE = 0.001  # about what Ultralytics chooses by itself for five classes
COLUMNS = "old mAP50", "old mAP50-95", "new AP50", "mAP50", "mAP50-95"


def with_detections(model: YOLO, sample: Sample) -> Sample:
    """Without those that only mistake a labelled object for an old class."""
    (result,) = model.predict(sample.image, verbose=False)
    found = result.boxes
    found = found[box_iou(found.xyxy, found.xyxy.new_tensor(sample.boxes)).amax(1) < 0.5]
    names = tuple(model.names[int(index)] for index in found.cls)
    boxes = tuple(map(tuple, found.xyxy.tolist()))
    return replace(sample, names=sample.names + names, boxes=sample.boxes + boxes)


class Draw:
    """One choice of new images, and each way of learning them."""

    def __init__(self, case: Case, data: Path, cache: Path, seed: int) -> None:
        self.case, self.seed, self.folder = case, seed, cache / f"draw-{seed}"
        self.base = base_model(case, data, cache)
        parts, rng = splits(case, data), random.Random(seed)
        self.names = [*old_names(case, parts), case.new]
        showing = [sample for sample in parts["train"] if case.new in sample.names]
        self.new = [sample.only([case.new]) for sample in rng.sample(showing, NEW_IMAGES)]
        old = [sample for sample in parts["train"] if case.new not in sample.names]
        self.old = rng.sample(old, min(OLD_PHOTOS, len(old)))

    def learned(self, name: str, *, old: bool = False) -> Path:
        if not (out := self.folder / f"{name}.pt").exists():
            new = write_dataset(self.folder / "new", [self.case.new], train=self.new)
            photos = write_dataset(self.folder / "photos", [], train=self.old).parent
            old_photos = photos / "train" / "images" if old else None
            vision.learn(self.base, new.parent, out, old=old_photos, seed=self.seed)
        return out

    def fine_tuned(self, name: str) -> Path:
        if (out := self.folder / f"{name}.pt").exists():
            return out
        samples, settings = self.new, {"lr0": FINE_TUNING_RATE, **self.case.settings}
        if name == "frozen":
            samples = [*map(partial(with_detections, YOLO(self.base)), samples)]
            settings["freeze"] = BACKBONE_LAYERS
        elif name == "replay":
            samples = samples + self.old[:REPLAYED]
        # The trainer insists on validating at the end, but nothing is chosen by that.
        data = write_dataset(
            self.folder / f"{name}-data", self.names, train=samples, val=samples[:2]
        )
        return trained(
            self.base, data, out, epochs=self.case.tuning_epochs, seed=self.seed, **settings
        )


def scores(model: Path, dataset: Path, classes: int) -> list[float]:
    """`COLUMNS`, from Ultralytics' own `val` on the test split."""
    if not (kept := model.with_suffix(".json")).exists():
        where = {"project": model.parent, "name": "val", "exist_ok": True}
        found = YOLO(model).val(data=dataset, split="test", plots=False, workers=0, **where).box
        kept.write_text(json.dumps([found.ap50.tolist(), found.ap.tolist()]))
    # The base model has no figure for the new class.
    ap50, ap = ([*each, 0.0][:classes] for each in json.loads(kept.read_text()))
    return [fmean(ap50[:-1]), fmean(ap[:-1]), ap50[-1], fmean(ap50), fmean(ap)]


def models(
    case: Case, data: Path, cache: Path, draws: int, baseline_draws: int
) -> Iterator[tuple[str, list[Path]]]:
    each = [Draw(case, data, cache, seed) for seed in range(draws)]
    yield "the base model", [base_model(case, data, cache)]
    yield "`learn`", [draw.learned("learn") for draw in each]
    yield "`learn --old`", [draw.learned("learn-old", old=True) for draw in each]
    for name, title in (
        ("plain", "plain fine-tuning"),
        ("frozen", "frozen backbone, own detections as labels"),
        ("replay", f"replay of {REPLAYED} old images"),
    ):
        yield title, [draw.fine_tuned(name) for draw in each[:baseline_draws]]
    yield "retraining on all the data", [retrained_model(case, data, cache)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--baseline-draws", type=int, default=3)
    parser.add_argument("--speed", action="store_true", help="measure time and RAM instead")
    options = parser.parse_args()
    data, root = options.data.resolve(), options.cache.resolve()
    warnings.filterwarnings("ignore", "the model had no memory")
    if options.speed:
        return print_speed(data, root / "speed")
    tables = {}
    for name in options.cases:
        case, cache = CASES[name], root / name
        dataset, tables[name] = whole_dataset(case, data, cache), []
        classes = len(old_names(case, splits(case, data))) + 1
        for title, paths in models(case, data, cache, options.draws, options.baseline_draws):
            columns = zip(*(scores(path, dataset, classes) for path in paths), strict=True)
            tables[name].append([title, len(paths), *map(spread, columns)])
    for name, rows in tables.items():
        print_table([f"{name} learns {CASES[name].new}", "runs", *COLUMNS], rows)
    return None


if __name__ == "__main__":
    main()

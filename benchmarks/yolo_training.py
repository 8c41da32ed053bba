"""The part of `yolo.py` that Ultralytics does itself: its data sets, its trainer and its scores."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")

import torch
import yaml
from ultralytics import YOLO
from ultralytics.data import utils as data_utils
from ultralytics.utils import torch_utils

from orthokeep.vision.data import DataSet, Sample

data_utils.check_font = lambda _: None  # Nothing is drawn, so no font need be downloaded.
torch_utils.NUM_THREADS = torch.get_num_threads()  # It would otherwise ignore OMP_NUM_THREADS.


class Case(NamedTuple):
    folder: str
    new: str
    apart: bool  # whether the base model never saw an image that shows the new class
    base_epochs: int
    more_epochs: int  # of retraining on all the data
    tuning_epochs: int  # of the baselines, on the new images
    settings: dict[str, float]  # of every run of Ultralytics' trainer


CASES = {
    "ppe": Case("ppe", "helmet", False, 22, 8, 8, {"imgsz": 256}),
    # Each photo shows one object that fills it, and so short a run cannot afford mosaics of them.
    "trashnet": Case(
        "trashnet-boxes", "metal", True, 16, 6, 15, {"imgsz": 128, "mosaic": 0.0, "scale": 0.25}
    ),
}
SETTINGS = {
    "cache": "ram",
    "workers": 0,
    "val": False,
    "plots": False,
    "batch": 8,
    "nbs": 8,
    "optimizer": "AdamW",
    "lr0": 0.002,
    "momentum": 0.9,
    "warmup_epochs": 1,
    "warmup_bias_lr": 0.0,
    "close_mosaic": 3,
    "channels_last": True,
    "deterministic": False,
    "device": "cpu",
    "amp": False,
}


def splits(case: Case, data: Path) -> dict[str, list[Sample]]:
    dataset = DataSet(data / case.folder)
    training, validation = dataset.training_and_validation()
    return {"train": training, "val": validation, "test": dataset.testing()}


def write_dataset(folder: Path, names: Sequence[str], **parts: Sequence[Sample]) -> Path:
    """In Ultralytics' layout, with the labels of the classes in `names` only."""
    description = folder / "data.yaml"
    if description.exists():
        return description
    for split, samples in parts.items():
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
        for sample in samples:
            shutil.copyfile(sample.image, folder / split / "images" / sample.image.name)
            boxes = torch.tensor(sample.boxes).reshape(-1, 4) / torch.tensor(sample.size * 2)
            rows = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)
            (folder / split / "labels" / f"{sample.image.stem}.txt").write_text(
                "".join(
                    f"{names.index(name)} {' '.join(f'{x:.6f}' for x in row)}\n"
                    for name, row in zip(sample.names, rows.tolist(), strict=True)
                    if name in names
                )
            )
    folders = {split: f"{split}/images" for split in parts}
    description.write_text(yaml.safe_dump({**folders, "names": dict(enumerate(names))}))
    return description


def trained(start: Path | str, dataset: Path, out: Path, **settings: object) -> Path:
    """Run Ultralytics' trainer, unless `out` is there. An interrupted run goes on."""
    if not out.exists():
        run = out.with_suffix("")
        last = run / "weights" / "last.pt"
        if last.exists():
            YOLO(last).train(resume=True)
        else:
            where = {"project": run.parent, "name": run.name, "exist_ok": True}
            YOLO(start).train(data=dataset, **where, **SETTINGS | settings)
        last.rename(out)
    return out


def old_names(case: Case, parts: dict[str, list[Sample]]) -> list[str]:
    return sorted({name for sample in parts["train"] for name in sample.names} - {case.new})


def base_model(case: Case, data: Path, cache: Path) -> Path:
    """YOLO11n, trained from random weights on every class but the new one."""
    parts = splits(case, data)
    seen = {
        split: [sample for sample in parts[split] if not (case.apart and case.new in sample.names)]
        for split in ("train", "val")
    }
    dataset = write_dataset(cache / "old-data", old_names(case, parts), **seen)
    return trained(
        "yolo11n.yaml", dataset, cache / "base.pt", epochs=case.base_epochs, **case.settings
    )


def whole_dataset(case: Case, data: Path, cache: Path) -> Path:
    parts = splits(case, data)
    return write_dataset(cache / "all-data", [*old_names(case, parts), case.new], **parts)


def retrained_model(case: Case, data: Path, cache: Path) -> Path:
    """The base model, trained further on all the images with all their labels."""
    base, dataset = base_model(case, data, cache), whole_dataset(case, data, cache)
    return trained(base, dataset, cache / "retrained.pt", epochs=case.more_epochs, **case.settings)

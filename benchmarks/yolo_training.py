"""The part of `yolo.py` that Ultralytics does itself: its data sets, its trainer and its scores."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")

import torch
from subsets import write_dataset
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
    rounds: tuple[int, ...]  # their epochs, for the base model and for retraining on all the data
    tuning_epochs: int  # of the baselines, on the new images
    settings: dict[str, float]  # of every run of Ultralytics' trainer


CASES = {
    "ppe": Case("ppe", "helmet", False, (22,), 8, {"imgsz": 256}),
    # Each photo shows one object that fills it, and so short a run cannot afford mosaics of them.
    "trashnet": Case(
        "trashnet-boxes", "metal", True, (16, 14), 15, {"imgsz": 128, "mosaic": 0.0, "scale": 0.25}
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


def trained(
    start: Path | str,
    dataset: Path,
    out: Path,
    callbacks: Mapping[str, Callable] | None = None,
    **settings: object,
) -> Path:
    """Run Ultralytics' trainer, unless `out` is there. An interrupted run goes on."""
    if not out.exists():
        run = out.with_suffix("")
        last = run / "weights" / "last.pt"
        if last.exists():
            YOLO(last).train(resume=True)
        else:
            where = {"project": run.parent, "name": run.name, "exist_ok": True}
            model = YOLO(start)
            for event, callback in (callbacks or {}).items():
                model.add_callback(event, callback)
            model.train(data=dataset, **where, **SETTINGS | settings)
        last.rename(out)
    return out


def from_scratch(case: Case, dataset: Path, out: Path) -> Path:
    """Each round starts from the weights of the last, with a fresh learning rate."""
    model: Path | str = "yolo11n.yaml"
    for number, epochs in enumerate(case.rounds, 1):
        own = out if number == len(case.rounds) else out.with_stem(f"{out.stem}-{number}")
        model = trained(model, dataset, own, epochs=epochs, **case.settings)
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
    return from_scratch(case, dataset, cache / "base.pt")


def whole_dataset(case: Case, data: Path, cache: Path) -> Path:
    parts = splits(case, data)
    return write_dataset(cache / "all-data", [*old_names(case, parts), case.new], **parts)


def retrained_model(case: Case, data: Path, cache: Path) -> Path:
    """Trained as the base model is, but on all the images with all their labels."""
    return from_scratch(case, whole_dataset(case, data, cache), cache / "retrained.pt")

"""Ultralytics' own trainer, offline."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")

import torch
from ultralytics import YOLO
from ultralytics.data import utils as data_utils
from ultralytics.utils import torch_utils

data_utils.check_font = lambda _: None  # Nothing is drawn, so no font need be downloaded.
torch_utils.NUM_THREADS = torch.get_num_threads()  # It would otherwise ignore OMP_NUM_THREADS.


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

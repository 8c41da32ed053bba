"""Ultralytics' own trainer, offline, as a user would run it on a CPU."""

import os
from pathlib import Path

from benchmarks.bench import Cost, python

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")

_PROGRAM = """
import sys, torch
from ultralytics import YOLO
from ultralytics.data import utils
from ultralytics.utils import torch_utils
utils.check_font = lambda _: None  # Nothing is drawn.
torch_utils.NUM_THREADS = torch.get_num_threads()  # It would ignore OMP_NUM_THREADS.
base, data, size, epochs, work = sys.argv[1:]
YOLO(base).train(data=data, imgsz=int(size), epochs=int(epochs), batch=8, nbs=8, val=False,
                 plots=False, amp=False, workers=0, cache=True, project=work, name="run")
"""


def fine_tune(base: Path, data: Path, out: Path, size: int, epochs: int) -> Cost:
    """It insists on a validation split, and gets one image for that."""
    (out.parent / "val.txt").write_text(str(min((data / "train/images").iterdir())))
    description = data / "ultralytics.yaml"
    description.write_text(f"{(data / 'data.yaml').read_text()}val: {out.parent / 'val.txt'}\n")
    cost = python("-c", _PROGRAM, base, description, size, epochs, out.parent)
    (out.parent / "run/weights/last.pt").replace(out)
    return cost

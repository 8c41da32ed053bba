"""`learn` beside another busy process, and what a call on a loaded model adds to the network.

    python benchmarks/responsiveness.py busy MODEL DATA
    python benchmarks/responsiveness.py call MODEL IMAGE

Leave the machine idle otherwise. `busy` learns five images of DATA.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import print_table
from PIL import Image

from orthokeep import vision
from orthokeep.vision.models.inference.views import plain_picture

PATIENCE = 100  # seconds
CALLS = 60
# GNU OpenMP's own default. Since it is set, the command leaves the waiting alone.
WAITING = {"OpenMP's default": {"GOMP_SPINCOUNT": "300000"}, "the commands' default": {}}


@contextmanager
def a_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def seconds_to_learn(model: Path, data: Path, environment: dict[str, str]) -> str:
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "orthokeep", "learn", model, data, "--limit", "5"]
        command += ["--out", Path(scratch) / model.name]
        options = {"env": os.environ | environment, "capture_output": True, "timeout": PATIENCE}
        start = time.perf_counter()
        try:
            subprocess.run(command, check=True, **options)
        except subprocess.TimeoutExpired:
            return f"over {PATIENCE}"
        return f"{time.perf_counter() - start:.1f}"


def busy(model: Path, data: Path) -> None:
    seconds_to_learn(model, data, {})  # so that every timed run finds the files in the page cache
    rows = {name: [name] for name in WAITING}
    for load in (nullcontext, a_busy_process):
        with load():
            for name, environment in WAITING.items():
                rows[name].append(seconds_to_learn(model, data, environment))
    print_table(["seconds", "idle", "beside one busy process"], rows.values())


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def call(path: Path, image: Path) -> None:
    model, frame = (
        vision.load_model(path, device="cpu"),
        np.asarray(Image.open(image).convert("RGB")),
    )
    adapter = model.adapter

    @torch.no_grad()
    def bare() -> None:
        """The resize and the network. Our detector's class head runs on its locator's boxes."""
        as_it_is = adapter.traits.scales_frames
        picture = frame if as_it_is else plain_picture(Image.fromarray(frame), adapter)
        adapter.detect(adapter.prepare_images([picture]))

    times = [(seconds_of(bare), seconds_of(lambda: model(frame))) for _ in range(CALLS)]
    plain, whole = map(median, zip(*times, strict=True))
    row = [adapter.network_summary()[0], f"{1000 * plain:.1f}", f"{1000 * whole:.1f}"]
    print_table(
        ["model", "resize and forward, ms", "call, ms", "ratio"], [[*row, f"{whole / plain:.3f}"]]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["busy", "call"])
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    {"busy": busy, "call": call}[arguments.part](arguments.model, arguments.data)

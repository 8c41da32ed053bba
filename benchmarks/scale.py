"""What a thousand classes and ten thousand watched images cost.

    python benchmarks/scale.py

It makes its own data. The classifier is a ResNet-50 with random weights, which does the same work.
"""

import threading
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
from common import print_table, timed_command
from PIL import Image

from orthokeep import vision
from orthokeep.core.memory.statistics import Tally
from orthokeep.study.demonstration.demo import BASE
from orthokeep.vision.data import DataSet
from orthokeep.vision.learning.memory import make_memory
from orthokeep.vision.learning.memory import memory_settings
from orthokeep.vision.models.model import Model

_CLASSES, _WATCHED = 1000, 10_000
_IDLE_SECONDS = 120


def write_photos(folder: Path, count: int, size: int = 64) -> None:
    folder.mkdir(parents=True)
    for index in range(count):
        pixels = np.random.default_rng().integers(256, size=(size, size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def many_classes(root: Path) -> list[list[str]]:
    write_photos(root / "new" / "ring", 10)
    for index in range(0, _CLASSES, 10):
        write_photos(root / "test" / str(index), 1)
    adapter, rows = vision.load_model(timm.create_model("resnet50")).adapter, []
    tally, samples = Tally(_CLASSES, 2048), DataSet(root / "test").training()[:4]
    tally.add(np.random.default_rng(0).random((4 * _CLASSES, 2048)), np.arange(_CLASSES).repeat(4))
    statistics = tally.statistics(keeps_rows=True)
    memory = make_memory(adapter, samples, memory_settings("auto", None), statistics=statistics)
    Model(adapter, memory).save(model := root / "model.safetensors")
    took = seconds(lambda: vision.learn(model, root / "new", root / "new.safetensors"))
    rows.append(["`learn`, 10 images", f"{took:.1f} s"])
    took = timed_command("evaluate", model, root / "test")
    return [*rows, ["`evaluate`, 100 images, with start-up", f"{took:.1f} s"]]


def many_images(root: Path) -> list[list[str]]:
    """None shows the class that is watched for, so all are read and none is learned."""
    write_photos(root / "one", 1, size=512)
    photo, inbox = (root / "one" / "0.jpg").read_bytes(), root / "inbox"
    inbox.mkdir()
    (inbox / "classes.txt").write_text("cup")
    for index in range(_WATCHED):
        (inbox / f"{index}.jpg").write_bytes(photo + str(index).encode())
        (inbox / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2")
    waits: list[tuple[float, float]] = []  # the clock and the processor's time, at each wait

    class Stop(threading.Event):
        def wait(self, timeout: float | None = None) -> bool:
            waits.append((time.perf_counter(), time.process_time()))
            if waits[-1][0] - waits[0][0] > _IDLE_SECONDS:
                self.set()
            return super().wait(timeout)

    start = time.perf_counter()
    vision.watch(BASE, inbox, root / "out.safetensors", containing="can", stop=Stop())
    ready = next(n for n, (a, b) in enumerate(pairwise(waits)) if b[1] - a[1] < 0.01)
    (first, used), (last, used_by_then) = waits[ready], waits[-1]
    return [
        ["`--watch`, until every image is read", f"{first - start:.1f} s"],
        ["`--watch`, idle", f"{(used_by_then - used) / (last - first):.1%} of a core"],
    ]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with TemporaryDirectory() as scratch:
        print_table(["", "cost"], many_classes(Path(scratch)) + many_images(Path(scratch)))

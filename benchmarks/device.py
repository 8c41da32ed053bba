"""What a small device has to do, with one thread.

python benchmarks/device.py [learn] [train] [runtimes] [help] [kills] [--out DIR]
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread

import numpy as np
import onnxruntime
import torch
from common import print_table
from scenarios import Scenarios, write_voc

from orthokeep import load, vision
from orthokeep.core.memory.memory import statistics_in
from orthokeep.vision import load_model
from orthokeep.vision.commands import watch as watching
from orthokeep.vision.data import arrivals
from orthokeep.vision.data.images import open_image
from orthokeep.vision.models.inference.detection import detect
from orthokeep.vision.models.model import Model

CPU = torch.device("cpu")
KILLS = 50


def measured(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak MB of a Python process with one thread."""
    # A child starts with its parent's peak, so a small process in between does the measuring.
    between = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=-3, check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", between, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    peak = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return time.perf_counter() - start, int(peak) * 1024 / 1e6


class Benchmark:
    def __init__(self, out: Path, scratch: Path) -> None:
        self.film, self.scratch = Scenarios(out, out / "films").film, scratch
        self.mixed, self.model = out / "films" / "mixed", out / "belt.safetensors"
        self.old, self.frames = self.film("old", "train"), self.film("mixed", "train")
        if not self.model.exists():
            vision.train(out / "films" / "old", self.model)
        self.out = scratch / "out.safetensors"

    def learn(self) -> None:
        bare, rows = measured("-c", "import torch, torchvision, timm")[1], []
        for count in (150, 1500):
            command = "learn", self.model, self.mixed, "--limit", count, "--out", self.out
            seconds, peak = measured("-m", "orthokeep", *command)
            f1 = vision.evaluate(self.out, self.mixed)["f1"]
            rows.append([count, f"{seconds / count:.2f}", f"{peak - bare:.0f}", f"{f1:.3f}"])
        print_table(["images", "seconds each", f"MB above the imports' {bare:.0f}", "F1"], rows)

    def train(self) -> None:
        rows = []
        for count in (30, 300):
            data = write_voc(self.scratch / str(count), self.old[:count])
            seconds, peak = measured("-m", "orthokeep", "train", data, "--out", self.out)
            rows.append([count, round(seconds), round(peak)])
        print_table(["images", "seconds", "peak MB"], rows)

    def runtimes(self) -> None:
        vision.export(self.model, path := self.scratch / "model.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        detector, times, differences = load_model(self.model, device="cpu").adapter, [], []
        for sample in self.film("mixed", "test"):
            image, start = open_image(sample.image), time.perf_counter()
            ours = detect(detector, image).above(detector.threshold)
            middle = time.perf_counter()
            boxes, scores, classes, _ = session.run(None, {"image": np.asarray(image)})
            times.append((middle - start, time.perf_counter() - middle))
            # Objects with nearly equal scores may come in either order.
            order = [int(abs(boxes - box).sum(1).argmin()) for box in ours.boxes]
            if len(order) == len(boxes) and classes[order].tolist() == ours.classes.tolist():
                pairs = (boxes, ours.boxes), (scores, ours.scores)
                differences.append([abs(a[order] - b).max(initial=0) for a, b in pairs])
        print_table(
            ["frames a second", "PyTorch", "onnxruntime"],
            [["", *(1 / np.median(times, 0)).round(1)]],
        )
        print(f"\n{len(differences)} of {len(times)} frames give the same objects.")
        print("Largest differences, in pixels and in score:", np.max(differences, 0))

    def help(self) -> None:
        seconds = median(measured("-m", "orthokeep", "--help")[0] for _ in range(9))
        print(f"\n--help takes {seconds:.2f} s")

    def kills(self) -> None:
        """Each watcher is forked, which saves its imports. Half die as a write begins."""
        arrivals.SETTLING_SECONDS, watching.POLLING_SECONDS, watching.BATCH = 0, 0.01, 2
        frames, rng, writing = self.frames[:60], random.Random(0), 0
        inbox = write_voc(self.scratch / "inbox", frames)
        whole = self.scratch / "whole.safetensors"

        def watch(out: Path) -> None:
            vision.watch(self.model, inbox, out, limit=len(frames))

        watch(whole)
        shutil.copy(self.model, self.out)
        for kill in range(KILLS):
            before = {*self.scratch.glob(".partial*")}
            if not (child := os.fork()):
                Thread(target=watch, args=[self.out], daemon=True).start()
                time.sleep(600)
                os._exit(1)
            until = time.monotonic() + (10 if kill % 2 else rng.uniform(0, 2.5))
            while time.monotonic() < until:
                if kill % 2 and {*self.scratch.glob(".partial*")} - before:
                    until = min(until, time.monotonic() + rng.uniform(0, 0.3))
                time.sleep(0.002)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            writing += bool({*self.scratch.glob(".partial*")} - before)
            record = Model.load(self.out, CPU).watched
        learned = len(record.images) if record else 0
        watch(self.out)
        counts = [statistics_in(load(path)).counts for path in (self.out, whole)]
        images = Model.load(self.out).watched.images
        print(f"\nThe model opened after all {KILLS} kills, {writing} of them during a write.")
        print(f"{learned} were learned between kills; at the end {len(images)} of {len(frames)},")
        print(f"{len(set(images))} distinct. Objects by class, with kills and without:", *counts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["learn", "train", "runtimes", "help", "kills"])
    parser.add_argument("--out", type=Path, default=Path("runs/twin-learning"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in arguments.parts:
        with TemporaryDirectory() as folder:
            getattr(Benchmark(arguments.out, Path(folder)), part)()

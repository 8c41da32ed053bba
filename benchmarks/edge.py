"""Learning in ONNX Runtime, without PyTorch, beside the same lessons in PyTorch.

    python benchmarks/edge.py DATA [--out DIR] [--only PART]... [--seeds N]...

DATA holds real-belt, trashnet-boxes and ppe. It installs orthokeep-edge under DIR, and resumes.
Every command runs on one thread. The parts that start with "time" need the machine to themselves.
`--seeds` are the draws of a lesson's images. In 32 bits, ONNX gives PyTorch's lesson, so it gets
only the first draw.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
from common import SEEDS, arguments_for_parts
from edge_cases import NEW, Case
from edge_tables import KINDS, print_tables
from subsets import write_dataset

from orthokeep import vision
from orthokeep.study.comparison.journal import Journal
from orthokeep.vision.data.images import open_image
from orthokeep.vision.models.onnx.sessions import Session
from orthokeep.vision.models.onnx.tracing import pixels
from orthokeep.vision.models.onnx.tracing import traced
from orthokeep.vision.models.inference.views import plain_picture
from orthokeep.vision.learning.targets.new_images import choose_stream

_FRAMES, _STARTS = 20, 3
# A child's `ru_maxrss` starts at its parent's, so the command reports its own peak.
_WITH_PEAK = """
import atexit, sys
from orthokeep.cli import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()
"""


class Ran(NamedTuple):
    printed: str
    seconds: float
    megabytes: float


class Benchmark:
    def __init__(self, data: Path, out: Path) -> None:
        self.cases, self.out = {name: Case(name, data, out) for name in NEW}, out
        self.journal = Journal(out / "edge-results", {})

    def parts(self, draws: Sequence[int]) -> Iterator[tuple[str, Callable[[], object]]]:
        yield "size", self.sizes
        for name, case in self.cases.items():
            for kind in ("torch", "int8"):
                yield f"f1/{name}/before/{kind}", partial(self.before, case, kind)
            for draw in draws:
                for kind in KINDS if draw == 0 else ("torch", "int8"):
                    yield f"f1/{name}/{draw}/{kind}", partial(self.after, case, kind, draw)
            yield f"time/{name}", partial(self.times, case)
        for images, kinds in ((150, KINDS), (1500, KINDS[2:])):
            for kind in kinds:
                yield f"ram/{images}/{kind}", partial(self.peak, images, kind)

    @cached_property
    def edge(self) -> Path:
        if not (folder := self.out / "edge-venv").exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            package = Path(__file__).resolve().parents[1] / "edge"
            subprocess.run([folder / "bin" / "pip", "install", "-qq", package], check=True)
        return folder

    def sizes(self) -> dict:
        """Of the whole environment, with pip."""
        files = (path for path in self.edge.glob("lib/**/*") if path.is_file())
        return {"megabytes": sum(path.stat().st_size for path in files) / 1e6}

    def run(self, kind: str, *arguments: object) -> Ran:
        python = sys.executable if kind == "torch" else self.edge / "bin" / "python"
        command, start = [python, "-c", _WITH_PEAK, *map(str, arguments)], time.perf_counter()
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        peak = int(done.stderr.partition("VmHWM:")[2].split()[0])
        return Ran(done.stdout, time.perf_counter() - start, peak * 1024 / 1e6)

    def learn(self, case: Case, kind: str, images: Path) -> tuple[Ran, Path]:
        out = images.with_name(f"{images.name}-{kind}{case.model(kind).suffix}")
        return self.run(kind, "learn", case.model(kind), images, "--out", out), out

    def scores(self, case: Case, kind: str, model: Path) -> dict:
        found = json.loads(self.run(kind, "evaluate", model, case.test_data(), "--json").printed)
        f1 = {name: one["f1"] for name, one in found["classes"].items()}
        return {"new": f1.pop(NEW[case.name]), "old": fmean(f1.values())}

    def before(self, case: Case, kind: str) -> dict:
        return self.scores(case, kind, case.model(kind))

    def after(self, case: Case, kind: str, draw: int) -> dict:
        return self.scores(case, kind, self.learn(case, kind, case.lesson(draw))[1])

    def peak(self, images: int, kind: str) -> dict:
        """On TrashNet's photos of any class, with only the metal labelled."""
        case = self.cases["trashnet-boxes"]
        chosen = choose_stream(case.dataset.read("train"), None, images, 0)
        data = write_dataset(case.folder / f"photos-{images}", [NEW[case.name]], train=chosen)
        return {"megabytes": self.learn(case, kind, data.parent)[0].megabytes}

    def times(self, case: Case) -> dict:
        """Seconds. The frames go through the models that have just learned, in turns."""
        lessons = {kind: self.learn(case, kind, case.lesson(0)) for kind in KINDS}
        paths = [sample.image for sample in case.parts()[2][:_FRAMES]]
        starts = {
            kind: median(self.run(kind, "predict", model, paths[0]).seconds for _ in range(_STARTS))
            for kind, (_, model) in lessons.items()
        }
        models = {kind: vision.load_model(model) for kind, (_, model) in lessons.items()}
        calls = models | {"yolo11n": _yolo(models["onnx"].adapter)}
        frames = {kind: [] for kind in calls}
        for image in map(open_image, paths):
            for kind, call in calls.items():
                start = time.perf_counter()
                call(image)
                frames[kind].append(time.perf_counter() - start)
        return {
            "learn": {kind: ran.seconds for kind, (ran, _) in lessons.items()},
            "start": starts,
            "frame": {kind: median(own) for kind, own in frames.items()},
        }


def _yolo(ours) -> Callable:
    """YOLO11n with random weights, on our input, in our session. Its suppression is left out."""
    from torch import nn
    from yolo_training import YOLO

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = type(YOLO("yolo11n.yaml").model)("yolo11n.yaml", nc=5, verbose=False).fuse()

        def forward(self, given: list) -> object:
            return self.net(given[0])[0]

    network, sessions = Network(), {}

    def call(image) -> list[np.ndarray]:
        planes = ours.pixels(plain_picture(image, ours))
        if (size := planes.shape[2:]) not in sessions:  # which is slow once, and so not the median
            graph = traced(network, pixels(size), ["found"], quick=True)
            sessions[size] = Session(graph.SerializeToString())
        return sessions[size]({"pixels": planes})

    return call


def main(data: Path, out: Path, only: list[str] | None, seeds: list[int] | None) -> None:
    benchmark = Benchmark(data, out)
    for name, work in benchmark.parts(seeds or SEEDS):
        if name.startswith(tuple(only or [""])):
            print(name, json.dumps(benchmark.journal.once(name, work)), flush=True)
    print_tables(benchmark.journal.folder)


if __name__ == "__main__":
    main(**arguments_for_parts(__doc__, "runs/real-scenes"))

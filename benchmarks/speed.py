"""The time of every command and Python entry, on a small input and on one ten times as large.

The inputs are simulated. `twin live` and `twin node` follow the plant's clock, so `Twin.step`
stands for them.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from threading import Event
from typing import NamedTuple

import timm
import torch
from PIL import Image

import orthokeep
from benchmarks.bench import Bench, command
from benchmarks.scenes import read, written
from benchmarks.tables import table
from orthokeep import page, plant, study, twin, vision
from orthokeep.vision import defaults
from orthokeep.vision.models.own.backbones import make_backbone
from orthokeep.vision.models.own.basic import BasicDetector
from orthokeep.vision.models.own.detector import TunedDetector
from orthokeep.vision.models.own.embedding import COARSE, FINE

SIZES = (4, 40)  # images
_LINE = Path(__file__).parents[1] / "examples/twin"
_ROUNDS = 30


class Job(NamedTuple):
    name: str
    words: str | None  # of the command
    call: Callable[[], object] | None  # None where that is the command, less its start-up


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def inputs(_: Bench, folder: Path, size: int) -> float:
    """So many frames without cans and with them, and a detector of the first. Gives its time."""
    for name, exclude in (("old", ["can"]), ("new", [])):
        plant.simulate(folder / "film" / name, seconds=3 * size, exclude=exclude)
        frames = [
            one for one in read(folder / "film" / name, "train") if exclude or "can" in one.names
        ]
        written(folder / name, frames[:size])
    header, *rows = (_LINE / "line-readings.csv").read_text().splitlines()
    rows = [f"{5 * n},{rows[n % len(rows)].partition(',')[2]}" for n in range(36 * size)]
    (folder / "readings.csv").write_text("\n".join([header, *rows]))
    return command("train", folder / "old", "--quick", "--out", folder / "base").seconds


def _growing(own: Path, base: Path, out: Path, size: int) -> Iterator[Job]:
    """Each works on `size` images, on that many batches, or on so many half minutes of a plant."""
    new, old, photos, line = own / "new", own / "old", own / "new/train/images", _LINE / "line.toml"
    model, masses, readings = vision.load_model(base), {"cup": 0.01}, own / "readings.csv"
    yield Job(
        "simulate",
        f"--seconds {size} --out {out}/a",
        partial(plant.simulate, out / "b", seconds=size),
    )
    yield Job("evaluate", f"{base} {old}", partial(vision.evaluate, model, old))
    yield Job("predict", f"{base} {photos}", partial(vision.predict, model, photos))
    yield Job(
        "predict --mass", f"cup=0.01 {base} {photos}", partial(vision.weigh, model, photos, masses)
    )
    yield Job(
        "discover",
        f"{base} {photos} --out {out}/c",
        partial(vision.discover, model, photos, out / "d"),
    )
    yield Job(
        "remember",
        f"{base} {old} --out {out}/e",
        partial(vision.remember, model, old, out / "e"),
    )
    yield Job("learn", f"{base} {new} --force --out {out}/f", None)
    yield Job("add_classes", None, partial(vision.add_classes, model, None, new, force=True))
    yield Job("learn --watch", f"{base} {new} --force --limit {size} --out {out}/g", None)
    yield Job("serve", None, partial(_served, shutil.copy(base, out / "h"), photos))
    yield Job("frames", None, lambda: [*vision.frames(photos)])
    yield Job(
        "twin run",
        f"{line} --seconds {30 * size} --out {out}/i",
        partial(twin.run_twin, line, out / "i", seconds=30 * size),
    )
    yield Job(
        "twin fit",
        f"{line} --readings {readings} --out {out}/j",
        partial(twin.fit_twin, line, out / "j", readings=readings),
    )
    yield Job("Twin.step", None, lambda: [*map(twin.Twin(line).step, range(1, 6 * size))])
    network, batches = timm.create_model("resnet18"), [torch.rand(4, 3, 128, 128)] * size
    yield Job("orthokeep.remember", None, partial(orthokeep.remember, network, batches))


def _served(model: Path, photos: Path) -> None:
    def frames() -> Iterator[Image.Image]:
        yield from vision.frames(photos)
        stop.set()

    page.serve(model, frames(), port=0, report=len, stop=(stop := Event()))


def _constant(base: Path, lessons: list[Path], out: Path) -> Iterator[Job]:
    """These read no images, or bring their own."""
    one, both = lessons[0], " ".join(map(str, lessons))
    yield Job("--help", "", None)
    yield Job("load_model", None, partial(vision.load_model, one))
    yield Job("inspect", f"{one}", partial(vision.inspect, one))
    yield Job("history", f"{one}", partial(vision.history, one))
    yield Job("undo", f"{one} --out {out}/a", partial(vision.undo, one, out / "a"))
    yield Job(
        "classes",
        f"{one} --remove cup --out {out}/a",
        partial(vision.classes, one, out / "a", remove=["cup"]),
    )
    yield Job(
        "merge",
        f"{base} {both} --force --out {out}/a",
        partial(vision.merge, base, lessons, out / "a", force=True),
    )
    yield Job("export", f"{one} --out {out}/b.onnx", None)
    yield Job("export --learnable", f"{one} --out {out}/c.onnx", None)
    yield Job("demo", None, partial(study.demo, out / "d"))
    options = {"new": "can", "model": out / "d/progress/base.safetensors", "methods": ["auto"]}
    plant.simulate(out / "e/old", seconds=20, exclude=["can"])
    plant.simulate(out / "e/new", seconds=20)
    yield Job("compare", None, partial(study.compare, out / "e", out / "f", limit=4, **options))


def timed(bench: Bench, folder: Path, size: int | None) -> dict[str, list[float | None]]:
    """For each job, the seconds of its command and of its function."""
    base = bench.folder(inputs, SIZES[1]) / "base"
    if size:
        jobs = _growing(bench.folder(inputs, size), base, folder, size)
    else:
        jobs = _constant(base, [bench.folder(timed, one) / "f" for one in SIZES], folder)
    return {
        name: [
            None if words is None else command(*f"{name} {words}".split()).seconds,
            call and seconds(call),
        ]
        for name, words, call in jobs
    }


def _in_turn(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    rounds = [[*map(seconds, calls.values())] for _ in range(_ROUNDS)]
    return dict(zip(calls, map(median, zip(*rounds, strict=True)), strict=True))


def frames(_: Bench, __: Path) -> dict[str, float]:
    """A frame of 640×480 at 320 pixels, with random weights that propose nothing."""

    def tuned(stride: int) -> TunedDetector:
        backbone = make_backbone(defaults.DETECTOR_BACKBONE, download=False)
        return TunedDetector(
            backbone, ["can"], 320, defaults.EMBEDDING_BACKBONE, patch_stride=stride
        )

    detectors = {
        "basic detector on ResNet-18": BasicDetector(
            make_backbone("resnet18", download=False), ["can"], 320
        ),
        "default detector, for large objects": tuned(COARSE),
        "default detector, for small objects": tuned(FINE),
    }
    frame = Image.effect_noise((640, 480), 50).convert("RGB")
    return _in_turn(
        {name: partial(vision.load_model(one), frame) for name, one in detectors.items()}
    )


def steps(_: Bench, __: Path) -> dict[str, float]:
    """SGD on ResNet-18, with one image of 224 pixels."""
    images = torch.rand(64, 3, 224, 224)

    def stepping(**settings: str) -> Callable[[], object]:
        network = timm.create_model("resnet18").eval()
        optimizer = torch.optim.SGD(network.parameters(), 1e-6)
        if settings:
            orthokeep.protect(
                optimizer, network, orthokeep.remember(network, images.split(16), **settings)
            )

        def step() -> None:
            optimizer.zero_grad()
            network(images[:1]).square().mean().backward()
            optimizer.step()

        return step

    methods = {"plain": {}, "`auto`": {"method": "auto"}, "`fisher`": {"method": "fisher"}}
    return _in_turn({name: stepping(**own) for name, own in methods.items()})


def tables(bench: Bench) -> dict[str, str]:
    def cell(*times: float | None) -> str:
        return " / ".join(f"{one:.1f}" for one in times if one is not None)

    def ratios(title: str, times: Mapping[str, float]) -> str:
        first = next(iter(times.values()))
        rows = ([name, round(1000 * one), f"{one / first:.2f}"] for name, one in times.items())
        return table([title, "ms", "ratio"], rows)

    rows = [["`train --quick`", cell(*(bench.result(inputs, size) for size in SIZES)), ""]]
    small, large = (bench.result(timed, size) for size in SIZES)
    rows += [[f"`{name}`", *map(cell, small[name], large[name])] for name in small]
    rows += [[f"`{name}`", *map(cell, own)] for name, own in bench.result(timed, None).items()]
    return {
        "commands": table(["seconds, for 4 / 40 images", "command", "Python"], rows),
        "frame": ratios("a frame", bench.result(frames)),
        "step": ratios("a step", bench.result(steps)),
    }

"""A YOLO without PyTorch: its lessons and its frames. And the RAM of our own detector's lesson."""

import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.bench import Bench, Cost, python
from benchmarks.scenes import BELT, NEW, base_model, read, written
from benchmarks.tables import table
from benchmarks.yolo import CASES, HELMET, METAL, NO_BOOKS, SIZE, Case, photos, scores, taught
from orthokeep import vision
from orthokeep.vision.data import video

LESSONS = CASES | {
    "helmets, 30 photos": HELMET._replace(photos=30),
    "a belt's own YOLO learns metal": METAL._replace(base="belt.pt"),
    "no books, cats, phones, laptops or TVs": NO_BOOKS,
}
SIDES, SOURCES = (320, 640), ("photos", "1080p video")
_FRAMES, _ROUNDS, _PHONE_PHOTOS = 100, 40, 115

# Ultralytics would give ONNX Runtime every core.
_ONE_THREAD = """
import onnxruntime
options, Session = onnxruntime.SessionOptions(), onnxruntime.InferenceSession
options.intra_op_num_threads = 1
def one_thread(path, _=None, *more, **named):
    return Session(path, options, *more, **named)
"""
_THEIR_COMMAND = """
onnxruntime.InferenceSession = one_thread
from ultralytics.cfg import entrypoint
entrypoint()
"""


def installed(_: Bench, folder: Path) -> None:
    uv, package = [sys.executable, "-m", "uv", "--quiet"], Path(__file__).parents[1] / "edge"
    subprocess.check_call([*uv, "venv", "--python", sys.executable, folder / "venv"])
    wanted = "--compile-bytecode", "--reinstall-package", "orthokeep-edge", f"{package}[video]"
    subprocess.check_call([*uv, "pip", "install", "--python", folder / "venv", *wanted])


def on_the_device(bench: Bench, *arguments: object) -> Cost:
    executable = bench.folder(installed) / "venv/bin/python"
    return python("-I", "-m", "orthokeep", *arguments, executable=executable)


def exported(bench: Bench, folder: Path, base: str, side: int, int8: bool) -> None:
    old = bench.data("coco-sample") / "train/images" if int8 else None
    vision.export(
        bench.inputs / "yolo" / base,
        folder / "base.onnx",
        learnable=True,
        int8=old,
        image_size=side,
    )


def lesson(bench: Bench, folder: Path, case: Case, int8: bool = False) -> dict[str, float]:
    """The guard is on."""
    base, out = bench.folder(exported, case.base, SIZE, int8) / "base.onnx", folder / "model.onnx"
    absent = (word for name in case.absent for word in ("--absent", name))
    cost = on_the_device(bench, "learn", base, photos(bench, folder, case), *absent, "--out", out)
    costs = {"seconds": cost.cpu_seconds, "MB": 1000 * cost.gigabytes}
    return scores(bench, out, case) | costs | {"before": scores(bench, base, case)["others"]}


def phone_lesson(bench: Bench, folder: Path, int8: bool) -> list[float]:
    """Belt frames enlarged to 12 megapixels, and every tenth to 48. They lie on their side."""
    everything = read(bench.data(BELT), "train") + read(bench.data(BELT), "val")
    chosen = [one.only([NEW]) for one in everything if NEW in one.names][:_PHONE_PHOTOS]
    data, turned = written(folder / "data", chosen), Image.Exif()
    turned[274] = 6
    for number, path in enumerate(sorted(data.glob("train/images/*"))):
        size = (4032, 3024) if number % 10 else (8000, 6000)
        Image.open(path).resize(size).transpose(Image.Transpose.ROTATE_90).save(path, exif=turned)
    model, old = folder / "model.onnx", bench.data(BELT) / "train/images" if int8 else None
    vision.export(base_model(bench), model, learnable=True, int8=old)
    cost = on_the_device(bench, "learn", model, data, "--out", model)
    return [len(chosen), cost.cpu_seconds, 1000 * cost.gigabytes]


def sources(bench: Bench, folder: Path) -> None:
    samples = read(bench.data("coco-sample"), "test")[:_FRAMES]
    (folder / SOURCES[0]).mkdir()
    with video.writing(folder / f"{SOURCES[1]}.mp4") as write:
        for number, sample in enumerate(samples):
            shutil.copy(sample.image, folder / SOURCES[0])
            still = Image.open(samples[number // 10].image).convert("RGB")
            write(number / 30, still.resize((1920, 1080)).rotate(0, translate=(number % 10 * 8, 0)))


def frames(bench: Bench, folder: Path, side: int) -> dict[str, list[float]]:
    """For each model and source: a frame's seconds in Python, and then the command's."""
    from ultralytics import YOLO

    pt = Path(shutil.copy(bench.inputs / "yolo" / METAL.base, folder))
    theirs = Path(YOLO(pt).export(format="onnx", imgsz=side, dynamic=True, simplify=False))
    ours, data = {"ours, on their ONNX": theirs}, photos(bench, folder, METAL._replace(photos=10))
    for name, int8 in ("ours, taught", False), ("ours, taught, in 8 bits", True):
        base = bench.folder(exported, METAL.base, side, int8) / "base.onnx"
        vision.learn(base, data, ours.setdefault(name, folder / f"{int8}.onnx"))
    baselines = {"Ultralytics, on the .pt": pt, "Ultralytics, on its ONNX": theirs}
    calls = {n: partial(YOLO(p).predict, imgsz=side, verbose=False) for n, p in baselines.items()}
    calls |= {name: vision.load_model(path) for name, path in ours.items()}
    results, scope = {name: [] for name in calls}, {}
    exec(_ONE_THREAD, scope)
    for source in (next(bench.folder(sources).glob(f"{one}*")) for one in SOURCES):
        arrays = [np.asarray(one) for one, _ in zip(vision.frames(source), range(_ROUNDS))]  # noqa: B905
        with patch("onnxruntime.InferenceSession", scope["one_thread"]):
            for name in baselines:
                calls[name](arrays[0])
        rounds = [
            [_seconds(call, array, bgr=name in baselines) for name, call in calls.items()]
            for array in arrays
        ]
        for (name, path), own in zip(
            (baselines | ours).items(), zip(*rounds, strict=True), strict=True
        ):
            if name in baselines:
                words = f"model={path}", f"source={source}", f"imgsz={side}", "save=False"
                cost = python("-c", _ONE_THREAD + _THEIR_COMMAND, "predict", *words)
            else:
                cost = on_the_device(bench, "predict", path, source)
            results[name] += [median(own), cost.cpu_seconds]
    return results


def _seconds(call: object, array: np.ndarray, *, bgr: bool) -> float:
    frame, start = array[..., ::-1].copy() if bgr else array, time.process_time()
    call(frame)
    return time.process_time() - start


def tables(bench: Bench) -> dict[str, str]:
    def row(title: str, case: Case, int8: bool = False) -> list[object]:
        own, home = bench.result(lesson, case, int8), bench.result(taught, case, "learn")
        ap50 = [f"{one['ap50']:.1f}" for one in (own, home)] if case.classes else ["", ""]
        share = f"{own['ap50'] / home['ap50']:.0%}" if case.classes else ""
        false = f"{own['false']} / {home['false']}" if "false" in own else ""
        others = f"{own['before']:.1f} to {own['others']:.1f}"
        ap = f"{own['ap']:.1f} / {home['ap']:.1f}"
        costs = f"{own['seconds']:.0f} / {home['seconds']:.0f}", round(own["MB"])
        return [title, " / ".join(filter(None, ap50)), share, ap, others, false, *costs]

    rows = [*map(row, LESSONS, LESSONS.values()), row("metal, in 8 bits", METAL, True)]
    tuned = bench.result(taught, METAL, "fine-tuning")
    costs = f"{tuned['seconds']:.0f}", round(1000 * tuned["GB"])
    rows += [
        [
            "metal, by fine-tuning",
            f"{tuned['ap50']:.1f}",
            "",
            f"{tuned['ap']:.1f}",
            "",
            tuned["false"],
            *costs,
        ]
    ]
    header = ["lesson", "AP50", "share", "AP", "other classes", "false", "CPU seconds", "MB"]
    speeds = []
    for side in SIDES:
        first, *_ = (results := bench.result(frames, side)).values()
        for name, own in results.items():
            cells = (f"{a / b:.2f}" for a, b in zip(own, first, strict=True))
            times = (
                f"{1000 * a:.0f} ms" if n % 2 == 0 else f"{a:.1f} s" for n, a in enumerate(own)
            )
            speeds.append([side if own is first else "", name, *(times if own is first else cells)])
    columns = [f"{source}, {way}" for source in SOURCES for way in ("Python", "command")]
    phones = (
        [name, *map(round, bench.result(phone_lesson, int8))]
        for name, int8 in (("32 bits", False), ("8 bits", True))
    )
    return {
        "edge lessons": table(header, rows),
        "edge frames": table(["pixels", "model", *columns], speeds),
        "edge RAM": table(["our detector", "photos", "CPU seconds", "MB"], phones),
    }

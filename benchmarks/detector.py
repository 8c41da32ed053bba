"""Our detector learns a class that had no labels, beside training again with all the data."""

import shutil
from pathlib import Path
from statistics import fmean

from benchmarks.bench import SEEDS, Bench, command
from benchmarks.fine_tuning import fine_tune
from benchmarks.scenes import BELT, NEW, base_model, drawn, read, trained, written
from benchmarks.tables import spread, table
from orthokeep import vision

YOLO_EPOCHS = 8  # which take at least as long as `train --quick`


def scores(bench: Bench, model: Path) -> dict[str, float]:
    found = vision.evaluate(model, bench.data(BELT))
    each = {name: own["f1"] for name, own in found["classes"].items()}
    map50 = found["map50"] * (1 - len(found["unknown_classes"]) / len(each))  # of all classes
    return {"new": each.pop(NEW), "old": fmean(each.values()), "map50": map50}


def as_trained(bench: Bench, _: Path, with_the_class: bool) -> dict[str, float]:
    model = bench.folder(trained, with_the_class) / "model.safetensors"
    return scores(bench, model) | {"seconds": bench.result(trained, with_the_class)}


def exported(bench: Bench, folder: Path) -> None:
    photos = bench.data(BELT) / "train/images"
    vision.export(base_model(bench), folder / "model.onnx", learnable=True, int8=photos)


def lesson(bench: Bench, folder: Path, photos: int, draw: int, onnx: bool) -> dict[str, float]:
    """With the default guard, so a refusal ends the benchmark."""
    data = written(folder / "data", drawn(read(bench.data(BELT), "val"), NEW, photos, draw))
    base = bench.folder(exported) / "model.onnx" if onnx else base_model(bench)
    cost = command("learn", base, data, "--out", out := folder / base.name)
    result = scores(bench, out) | {"seconds": cost.cpu_seconds, "GB": cost.gigabytes}
    out.unlink()
    return result


def yolo(bench: Bench, folder: Path) -> dict[str, float]:
    """From COCO's weights, on what our retrained detector gets, at its input size."""
    ours = bench.folder(trained, True)
    data = shutil.copytree(ours / "data", folder / "data")
    size = vision.inspect(ours / "model.safetensors")["image_size"]
    base, out = bench.inputs / "yolo/yolo11n-coco.pt", folder / "model.pt"
    cost = fine_tune(base, data, out, size, YOLO_EPOCHS)
    return scores(bench, out) | {"seconds": cost.cpu_seconds, "GB": cost.gigabytes}


def tables(bench: Bench) -> dict[str, str]:
    runs, rows = {"before": [bench.result(as_trained, False)]}, []
    for photos, onnx in ((5, False), (30, False), (30, True)):
        label = f"`learn`, {photos} photos{', 8-bit ONNX' * onnx}"
        runs[label] = [bench.result(lesson, photos, draw, onnx) for draw in SEEDS]
    runs["retrained on all labels"] = [bench.result(as_trained, True)]
    runs["YOLO11n, fine-tuned on all labels"] = [bench.result(yolo)]
    for label, own in runs.items():
        f1 = (spread((100 * one[key] for one in own), 1) for key in ("new", "old", "map50"))
        peak = f"{max(one['GB'] for one in own):.2f}" if "GB" in own[0] else ""
        rows.append([label, *f1, round(fmean(one["seconds"] for one in own)), peak])
    header = ["model", f"F1 of {NEW}", "old classes' F1", "mAP50", "CPU seconds", "GB"]
    return {"detector": table(header, rows)}

"""An operator's 60 answers on the page, beside 100 labelled photos. Labels play the operator."""

import random
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.bench import SEEDS, Bench
from benchmarks.scenes import read, written
from benchmarks.tables import spread, table
from orthokeep import vision
from orthokeep.page.station import Station
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import IOU, overlaps
from orthokeep.vision.data.images import open_image

NEW, ANSWERS, PHOTOS, SIZE = "helmet", 60, 100, 320
MODELS = {"a COCO YOLO": "yolo", "the same, without PyTorch": "onnx", "our detector": "ours"}


def base(bench: Bench, folder: Path, kind: str) -> str:
    """Ours has learned people and vests, in photos that no lesson uses."""
    yolo = vision.load_model(bench.inputs / "yolo/yolo11n-coco.pt").at_size(SIZE)
    if kind == "ours":
        samples = [one.only(["person", "vest"]) for one in read(bench.data("ppe"), "train")[1::2]]
        vision.train(written(folder / "data", samples), folder / "base.safetensors", quick=True)
        return "base.safetensors"
    if kind == "onnx":
        vision.export(yolo, folder / "base.onnx", learnable=True)
        return "base.onnx"
    yolo.save(folder / "base.pt")
    return "base.pt"


def photos(bench: Bench, draw: int) -> list[Sample]:
    return random.Random(draw).sample(read(bench.data("ppe"), "train")[::2], PHOTOS)


def f1_after(bench: Bench, model: Path, data: Path, split: str) -> float:
    vision.learn(model, data, out := data.parent / f"taught{model.suffix}", force=True)
    return vision.evaluate(out, bench.data("ppe"), split=split)["classes"][NEW]["f1"]


def labelled(bench: Bench, folder: Path, kind: str, draw: int, split: str = "test") -> float:
    data = written(folder / "data", [one.only([NEW]) for one in photos(bench, draw)])
    return f1_after(bench, bench.folder(base, kind) / bench.result(base, kind), data, split)


def answered(bench: Bench, folder: Path, kind: str, draw: int, split: str = "test") -> list[float]:
    """The right cards, and the F1. The download gives the lesson that the page would."""
    model = bench.folder(base, kind) / bench.result(base, kind)
    with closing(Station(model, folder / "page", 1e9, None)) as station:
        right = _operate(station, photos(bench, draw))
        station.write_answers(folder / "answers.zip")
    shutil.rmtree(folder / "page")
    return [right, f1_after(bench, model, folder / "answers.zip", split)]


def _operate(station: Station, samples: Sequence[Sample]) -> int:
    """It draws the first box, and then only ticks, with eight cards at a time as a browser has."""
    truth = {}
    for one in samples:
        frame = station.see(one.image.name, open_image(one.image))
        scale = frame.size[0] / one.size[0]
        truth[frame.id] = [tuple(scale * side for side in box) for box in one.only([NEW]).boxes]
    first = next(frame for frame, boxes in truth.items() if boxes)
    station.answer(first, truth[first][0], NEW, True, None)
    cards, right = [], 0
    for _ in range(ANSWERS):
        card, *cards = station.cards("operator", NEW, cards, [])
        is_right = bool((overlaps(card.box, truth[card.frame]) >= IOU).any())
        station.answer(card.frame, card.box, NEW, is_right, None)
        right += is_right
    return right


def tables(bench: Bench) -> dict[str, str]:
    rows = []
    for title, kind in MODELS.items():
        right, ticked = zip(*(bench.result(answered, kind, draw) for draw in SEEDS), strict=True)
        full = [bench.result(labelled, kind, draw) for draw in SEEDS]
        scores = (spread((100 * one for one in own), 1) for own in (ticked, full))
        rows.append([title, spread(right, 0), *scores, f"{sum(ticked) / sum(full):.0%}"])
    header = ["model", "right cards of 60", "F1 from those", "F1 from 100 photos", "share"]
    return {"page": table(header, rows)}

"""Frames and objects as the browser gets them."""

from collections.abc import Iterable

from typing_extensions import TypedDict

from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.data.scaling import Size


class Detection(TypedDict):
    name: str
    score: float
    box: list[float]


class Place(TypedDict):
    frame: str
    size: Size
    box: list[float]


def objects_in(found: Detections) -> list[Detection]:
    return [
        {"name": name, "score": round(float(score), 3), "box": rounded(box)}
        for name, score, box in zip(found.names, found.scores, found.boxes.tolist(), strict=True)
    ]


def place(frame: str, size: Size, box: Iterable[float]) -> Place:
    return {"frame": frame, "size": size, "box": rounded(box)}


def rounded(box: Iterable[float]) -> list[float]:
    return [round(float(side), 1) for side in box]

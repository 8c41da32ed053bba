"""Boxes with classes, as labels and as detections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orthokeep.arrays import Floats, Indices
from orthokeep.vision.runtime.found import Found
from orthokeep.vision.runtime.outputs import class_ids

EVERYWHERE = (0.0, 0.0, 1e9, 1e9)  # a classifier's box, which is clipped like any other


class Labels(NamedTuple):
    boxes: Floats  # (objects, 4): x0, y0, x1, y1
    classes: Indices  # (objects,): into the model's outputs


class Detections(NamedTuple):
    boxes: Floats
    classes: Indices
    scores: Floats

    def at(self, rows: Indices | NDArray[np.bool_]) -> "Detections":
        return Detections(self.boxes[rows], self.classes[rows], self.scores[rows])

    def above(self, threshold: float | Floats) -> "Detections":
        """`threshold` is one for all, or one for each detection."""
        return self.at(self.scores >= threshold)

    def named(self, classes: Sequence[str]) -> Found:
        names = [classes[one] for one in self.classes]
        return Found(self.boxes, self.scores, names, class_ids(classes)[self.classes])


def as_boxes(boxes: ArrayLike) -> Floats:
    return np.array(boxes, np.float32).reshape(-1, 4)


def areas(boxes: Floats) -> Floats:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def clipped(boxes: Floats, size: tuple[int, int]) -> Floats:
    return boxes.clip(0, np.array(size * 2, boxes.dtype))


def unsuppressed(rivals: NDArray[np.bool_], scores: Floats) -> Indices:
    """Non-maximum suppression: the surest first, each of which rules out its `rivals`."""
    kept, free = [], np.ones(len(scores), bool)
    for index in np.argsort(-scores, kind="stable"):
        if free[index]:
            kept.append(index)
            free &= ~rivals[index]
    return np.array(kept, np.int64)

"""Boxes with classes, as labels and as detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orthokeep.arrays import Floats, Indices

if TYPE_CHECKING:
    import supervision as sv

EVERYWHERE = (0.0, 0.0, 1e9, 1e9)  # a classifier's box, which is clipped like any other
IOU = 0.5  # from which a box counts as on its object
_SAME_OBJECT_IOU = 0.7


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image. A label has the score 1. A classifier's one box fills the image."""

    boxes: Floats  # (n, 4): x0, y0, x1, y1
    classes: Indices  # (n,): indices into the model's outputs, or into `class_names`
    scores: Floats  # (n,)
    class_names: Sequence[str] = ()  # of what a `Model` gives

    @classmethod
    def labelled(cls, boxes: Floats, classes: Indices) -> "Detections":
        return cls(boxes, classes, np.ones(len(classes), np.float32))

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def names(self) -> list[str]:
        return [self.class_names[one] for one in self.classes]

    def at(self, rows: Indices | NDArray[np.bool_]) -> "Detections":
        return Detections(self.boxes[rows], self.classes[rows], self.scores[rows], self.class_names)

    def above(self, threshold: float | Floats) -> "Detections":
        """`threshold` is one for all, or one for each detection."""
        return self.at(self.scores >= threshold)

    def to_supervision(self) -> "sv.Detections":
        """For the trackers, zones and annotators of supervision, which you must have installed."""
        import supervision as sv

        names = np.array(self.names, dtype=str)
        return sv.Detections(
            self.boxes, confidence=self.scores, class_id=self.classes, data={"class_name": names}
        )


def as_boxes(boxes: ArrayLike, dtype: type = np.float32) -> Floats:
    return np.array(boxes, dtype).reshape(-1, 4)


def areas(boxes: Floats) -> Floats:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def clipped(boxes: Floats, size: tuple[int, int]) -> Floats:
    return boxes.clip(0, np.array(size * 2, boxes.dtype))


def overlaps(first: ArrayLike, second: ArrayLike, *, of_first: bool = False) -> NDArray[np.float64]:
    """The area that each pair of boxes shares, over the area that it covers, or the first's."""
    a, b = (np.asarray(boxes, np.float64).reshape(-1, 4) for boxes in (first, second))
    low, high = np.maximum(a[:, None, :2], b[:, :2]), np.minimum(a[:, None, 2:], b[:, 2:])
    shared = (high - low).clip(0).prod(2)
    own, other = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (a, b))
    return shared / (own[:, None] + (0 if of_first else other - shared))


def nms(rivals: NDArray[np.bool_], scores: Floats) -> Indices:
    """Non-maximum suppression: the highest score first, each of which rules out its `rivals`."""
    kept, free = [], np.ones(len(scores), bool)
    for index in np.argsort(-scores, kind="stable"):
        if free[index]:
            kept.append(index)
            free &= ~rivals[index]
    return np.array(kept, np.int64)


def one_for_each_object(found: Detections) -> Detections:
    """Some models give an object several names. The surest stays."""
    return found.at(nms(overlaps(found.boxes, found.boxes) > _SAME_OBJECT_IOU, found.scores))

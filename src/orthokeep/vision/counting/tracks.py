"""What a belt and a gate share: an object over several frames, and finding it in the next.

Boxes are in shares of the frame's width and height.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.vision.data.boxes import Detections, one_for_each_object
from orthokeep.vision.data.scaling import Size


@dataclass(eq=False)
class Track:
    number: int
    box: Floats
    votes: Counter[str] = field(default_factory=Counter)
    counted: bool = False

    @property
    def name(self) -> str:
        """The class that most of its frames give it."""
        return self.votes.most_common(1)[0][0]

    def vote(self, name: str, score: float, weight: float = 1) -> None:
        """The scores only settle a tie."""
        self.votes[name] += weight * (1 + score / 100)  # type: ignore[assignment]


def objects_in(found: Detections, size: Size) -> Detections:
    """One detection for each, in shares of the frame's size."""
    found = one_for_each_object(found)
    return Detections(found.boxes / (size * 2), found.classes, found.scores, found.class_names)


def paired(likeness: Floats, least: float) -> dict[int, int]:
    """For some columns, a row each. The most alike are paired first."""
    rows, columns = (likeness >= least).nonzero()
    pairs: dict[int, int] = {}
    for index in np.argsort(-likeness[rows, columns]):
        if columns[index] not in pairs and rows[index] not in pairs.values():
            pairs[int(columns[index])] = int(rows[index])
    return pairs


def middles(boxes: Floats) -> Floats:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def widened(boxes: Floats, margin: float | Floats) -> Floats:
    """So that small or quick objects still overlap themselves."""
    return np.concatenate([boxes[..., :2] - margin, boxes[..., 2:] + margin], -1)

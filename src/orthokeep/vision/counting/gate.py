"""Counting the objects that cross a line, where each moves by itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.vision.counting.tracks import Track, middles, paired, widened
from orthokeep.vision.data.boxes import Detections, as_boxes, overlaps
from orthokeep.vision.data.pictures import Picture

_PAUSE = 1 / 16  # seconds between two looks, at least
_LOST = 1.0  # seconds
_SETTLED = 5.0  # seconds after its crossing, when an object that stays in the frame counts
_MARGINS, _SAME_IOU = (0.1, 0.6), 0.2  # as shares of a box's sides, the narrower first
_CLEAR = 0.1  # of its size, by which an object's middle must be past the line


@dataclass(eq=False)
class _Object(Track):
    time: float = 0
    velocity: Floats = field(default_factory=lambda: np.zeros(2))
    clear_at: Floats | None = None  # its last middle that was clear of the line
    crossed: float | None = None  # when

    def box_at(self, time: float) -> Floats:
        return self.box + np.tile(self.velocity * (time - self.time), 2)


class GateCounter:
    """An object counts once, however often it crosses, and in whichever direction."""

    def __init__(self, detect: Callable[[Picture], Detections], line: Floats) -> None:
        """`line` has the two ends, in pixels."""
        self._detect, self._line, self._numbers = detect, line, count(1)
        self._objects, self._looked = list[_Object](), -np.inf

    def see(self, time: float, picture: Picture) -> list[str]:
        """The classes of the objects that have crossed, once they are gone or have settled."""
        if time - self._looked < _PAUSE:
            return []
        patience, self._looked = max(_LOST, 2.5 * min(time - self._looked, _LOST)), time
        lost = [one for one in self._objects if time - one.time > patience]
        self._objects = [one for one in self._objects if time - one.time <= patience]
        found = self._detect(picture)
        pairs = self._pairs(time, found.boxes)
        for index, (name, box) in enumerate(zip(found.names, found.boxes, strict=True)):
            if index not in pairs:
                self._objects.append(_Object(next(self._numbers), box, time=time))
            one = self._objects[pairs.get(index, -1)]
            if one.time < time:
                velocity = (middles(box) - middles(one.box)) / (time - one.time)
                one.velocity = (one.velocity + velocity) / 2 if one.velocity.any() else velocity
            one.box, one.time = box, time
            one.vote(name, float(found.scores[index]))
            self._note_a_crossing(one, self._line / picture.size)
        settled = [
            o for o in self._objects if o.crossed is not None and time - o.crossed > _SETTLED
        ]
        return _counted(lost + settled)

    def finish(self) -> list[str]:
        return _counted(self._objects)

    def tracks(self, time: float) -> list[tuple[Track, Floats]]:
        return [(one, one.box_at(time)) for one in self._objects if one.time >= self._looked]

    def _pairs(self, time: float, boxes: Floats) -> dict[int, int]:
        known, pairs = as_boxes([one.box_at(time) for one in self._objects]), dict[int, int]()
        for margin in _MARGINS:
            likeness = overlaps(
                *(widened(own, margin * (own[:, 2:] - own[:, :2])) for own in (known, boxes))
            )
            likeness[[*pairs.values()]] = likeness[:, [*pairs]] = 0
            pairs |= paired(likeness, _SAME_IOU)
        return pairs

    def _note_a_crossing(self, one: _Object, line: Floats) -> None:
        middle, size = middles(one.box), float((one.box[2:] - one.box[:2]).mean())
        if abs(_side(middle, line)) < _CLEAR * size:
            return
        if one.clear_at is not None and one.crossed is None:
            path = np.stack([one.clear_at, middle])
            if (
                _side(path[0], line) * _side(middle, line)
                < 0
                >= _side(line[0], path) * _side(line[1], path)
            ):
                one.crossed = one.time
        one.clear_at = middle


def _side(point: Floats, line: Floats) -> float:
    """Its distance from the line, which is negative on one side."""
    (x, y), (across, down) = point - line[0], line[1] - line[0]
    return float((x * down - y * across) / (np.hypot(across, down) + 1e-12))


def _counted(objects: list[_Object]) -> list[str]:
    due = [one for one in objects if one.crossed is not None and not one.counted]
    for one in due:
        one.counted = True
    return [one.name for one in due]

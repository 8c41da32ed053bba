"""Counting on a belt, where an object keeps its place on the belt however that moves.

So tracks are kept in the belt's coordinates, and a few looks at each object are enough. One counts
as it leaves the frame, if the model has found it in most of the looks that showed its place. It is
remembered for a while, in case the belt backs up.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.vision.counting.motion import ENOUGH, Belt
from orthokeep.vision.counting.tracks import Track, middles, paired, widened
from orthokeep.vision.data.boxes import Detections, as_boxes
from orthokeep.vision.data.pictures import Picture

_FRAME = np.array([0.0, 0, 1, 1])
_MARGIN, _SAME_IOU = 0.02, 0.3
_EDGE = 0.015  # a box that ends this near may go on beyond the frame
_LEAST_IN_VIEW = 0.01
_FOUND = 0.6  # the share of its looks in which an object must be found
_LOOKS = 64  # that are remembered
_BACKING, _MOST_GONE = 20, 2000  # frames' lengths and objects, likewise
_LEAST_TRAVEL = 0.05  # from which the belt has run
_APART = 0.45  # seconds, from which two frames may show different stretches of belt
_JUMP = np.array([3.0, 3.0])


@dataclass(eq=False)
class _Object(Track):
    window: Floats = field(default_factory=_FRAME.copy)  # the frame, when it had this box
    found_in: deque[int] = field(default_factory=lambda: deque(maxlen=_LOOKS))  # the looks


class BeltCounter:
    """`found` has the classes of the objects in the last frame that the model was shown."""

    def __init__(self, detect: Callable[[Picture], Detections]) -> None:
        self._detect, self._belt, self._numbers = detect, Belt(), count(1)
        self._position, self._time, self.found = np.zeros(2), 0.0, list[str]()
        self._looks = deque[tuple[int, Floats]](maxlen=_LOOKS)  # with the belt's position
        self._in_view, self._gone = list[_Object](), list[_Object]()
        self._has_run = False

    def see(self, time: float, picture: Picture) -> list[str]:
        """The classes of the objects that have left the frame."""
        if not self._belt.is_due(time) or not (step := self._belt.look(time, picture)):
            return []
        self._time, found = time, None
        if (shift := step.shift) is None:
            shift = self._guessed_shift(found := self._detect(picture), step.seconds)
        self._position = self._position + shift
        if found is None and abs(self._position - self._looks[-1][1]).max() < ENOUGH:
            return []
        self._match(self._detect(picture) if found is None else found)
        self._has_run |= bool(abs(self._position - self._looks[0][1]).max() >= _LEAST_TRAVEL)
        inside = _in_view(self._boxes(self._in_view))
        inside |= np.array([one.found_in[-1] == self._looks[-1][0] for one in self._in_view], bool)
        left = [one for one, stays in zip(self._in_view, inside, strict=True) if not stays]
        self._in_view = [one for one, stays in zip(self._in_view, inside, strict=True) if stays]
        self._gone += left
        return self._counted(left)

    def finish(self) -> list[str]:
        """Those that are still in the frame, unless the belt has stood still all along."""
        return self._counted(self._in_view) if self._has_run else []

    def tracks(self, time: float) -> list[tuple[Track, Floats]]:
        """With their boxes in the frame."""
        since = np.tile(self._belt.velocity * (time - self._time), 2)
        return [*zip(self._in_view, self._boxes(self._in_view) + since, strict=True)]

    def _boxes(self, objects: list[_Object]) -> Floats:
        return as_boxes([one.box for one in objects], np.float64) + np.tile(self._position, 2)

    def _guessed_shift(self, found: Detections, seconds: float) -> Floats:
        """For a frame in which something else has changed, or too much."""
        if not self._looks:
            return np.zeros(2)
        coasting = self._belt.velocity * seconds if np.isfinite(seconds) else np.zeros(2)
        guesses = coasting, np.zeros(2)
        kept = [len(self._pairs(self._in_view, found.boxes, one)) for one in guesses]
        if 2 * max(kept) > len(self._in_view) and kept[1] > kept[0]:
            self._belt.velocity = np.zeros(2)
            return guesses[1]
        follows = coasting.any() and abs(coasting).max() < 1
        return coasting if follows or seconds < _APART or 2 * kept[0] > len(found) else _JUMP

    def _pairs(self, objects: list[_Object], boxes: Floats, shift: Floats) -> dict[int, int]:
        """Two boxes are compared where both frames reach, since either may be cut."""
        offset = np.tile(self._position + shift, 2)
        windows = as_boxes([one.window for one in objects], np.float64)[:, None] + offset
        both = _shared(windows, _FRAME)
        known: Floats = as_boxes([one.box for one in objects], np.float64)[:, None] + offset
        known, new = _shared(known, both), _shared(boxes[None], both)
        shown = (_areas(known) > 0) & (_areas(new) > 0)
        known, new = widened(known, _MARGIN), widened(new, _MARGIN)
        common = _areas(_shared(known, new))
        return paired(shown * common / (_areas(known) + _areas(new) - common + 1e-12), _SAME_IOU)

    def _match(self, found: Detections) -> None:
        gone = self._boxes(self._gone)
        back, near = _in_view(gone), abs(middles(gone)).max(1) < _BACKING
        self._in_view += [one for one, own in zip(self._gone, back, strict=True) if own]
        self._gone = [one for one, own in zip(self._gone, near & ~back, strict=True) if own]
        del self._gone[:-_MOST_GONE]

        objects, cut = self._in_view, _is_cut(found.boxes)
        pairs = self._pairs(objects, found.boxes, np.zeros(2))
        whole = [(n, objects[own]) for n, own in pairs.items() if not cut[n]]
        whole = [(n, one) for n, one in whole if not _is_cut(one.box - np.tile(one.window[:2], 2))]
        if whole:  # They tell the belt's position better than its small picture does.
            moved = found.boxes[[n for n, _ in whole]] - self._boxes([one for _, one in whole])
            self._position = self._position + np.median(middles(moved), 0)
        look, offset = self._looks[-1][0] + 1 if self._looks else 0, np.tile(self._position, 2)
        self._looks.append((look, self._position))
        for index, (name, score) in enumerate(zip(found.names, found.scores, strict=True)):
            box = found.boxes[index] - offset
            if index not in pairs:
                objects.append(_Object(next(self._numbers), box, window=_FRAME - offset))
            one = objects[pairs.get(index, -1)]
            if not cut[index] or _areas(box) > _areas(one.box):
                one.box, one.window = box, _FRAME - offset
            one.vote(name, float(score), 0.3 if cut[index] else 1)
            one.found_in.append(look)
        self.found = found.names

    def _counted(self, objects: list[_Object]) -> list[str]:
        """A look weighs as much as it shows of an object, and more if that is in its middle."""
        if not (objects := [one for one in objects if not one.counted]):
            return []
        looks = np.array([look for look, _ in self._looks])
        offsets = np.tile([position for _, position in self._looks], 2)
        for one in objects:
            boxes = one.box + offsets
            shown = _areas(_shared(boxes, _FRAME)) / _areas(one.box)
            weights = shown**4 * (2 - np.square(middles(boxes) - 0.5).sum(1))
            found = (looks[:, None] == np.array(one.found_in)).any(1)
            one.counted = bool(weights[found].sum() > _FOUND * weights.sum())
        return [one.name for one in objects if one.counted]


def _shared(first: Floats, second: Floats) -> Floats:
    low, high = (
        np.maximum(first[..., :2], second[..., :2]),
        np.minimum(first[..., 2:], second[..., 2:]),
    )
    return np.concatenate([low, high], -1)


def _areas(boxes: Floats) -> Floats:
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sides[..., 0] * sides[..., 1]


def _in_view(boxes: Floats) -> Any:
    return ((boxes[:, 2:] > _LEAST_IN_VIEW) & (boxes[:, :2] < 1 - _LEAST_IN_VIEW)).all(1)


def _is_cut(boxes: Floats) -> Any:
    return ((boxes[..., :2] < _EDGE) | (boxes[..., 2:] > 1 - _EDGE)).any(-1)

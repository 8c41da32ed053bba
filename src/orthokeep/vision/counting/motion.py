"""How far a belt has moved between two frames, and which frames are worth a look.

A belt moves as one piece, so one shift carries the earlier frame onto the later. It is the peak of
their normalised cross-correlation. Only the parts that have changed take part in that, or the
machine around the belt would outvote it.

Lengths are shares of the frame's width and height.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Floats, Indices
from orthokeep.vision.data.pictures import Picture

STRIDE = 0.2  # that the belt moves from one look to the next
ENOUGH = 0.7 * STRIDE  # for another run of the model

_PIXELS = 72 * 54  # of a frame, as it is compared
_PAUSE = 0.25  # seconds between two looks, at most
_MOST_SHIFT = 0.85
_NOISE = 1.5  # of 255, in a patch's detail
_CHANGED = 0.25  # of that detail
_LEAST_CHANGED = 6  # pixels
_LEAST_CORRELATION = 0.55
_LEAST_SHARED = 0.04  # of the changed detail, that both frames must show
_SURPRISE = 0.25  # of the correlation, which the least expected shift gives up


class Step(NamedTuple):
    """From one look to the next."""

    shift: Floats | None  # None if the frames differ, and no shift explains that
    seconds: float


class Belt:
    """Its `velocity` is as it was last seen, in a second."""

    def __init__(self) -> None:
        self.velocity: Floats = np.zeros(2)
        self._detail: Floats | None = None  # of the last frame that showed a change
        self._changed = self._looked = 0.0  # when that was, and the last look
        self._has_moved = False

    def is_due(self, time: float) -> bool:
        """Until it knows the belt's speed, it looks at every frame."""
        waited = time - self._looked
        far = abs(self.velocity).max() * waited >= 0.8 * STRIDE
        return far or waited >= 0.96 * _PAUSE or not self._has_moved

    def look(self, time: float, picture: Picture) -> Step | None:
        """None if nothing has changed."""
        before, now = self._detail, _detail_of(picture)
        waited, self._looked = time - self._looked, time
        if before is None or before.shape != now.shape:
            self._detail, self._changed = now, time
            return Step(None, np.inf)
        changed = _blurred(abs(now - before)) > _NOISE + _CHANGED * _blurred(abs(now) + abs(before))
        if changed.sum() < _LEAST_CHANGED:
            self.velocity = np.zeros(2)
            return None
        mask = _blurred(changed.astype(np.float32)) > 0
        shift = _shift(before * mask, now * mask, self.velocity * waited)
        if shift is not None:
            self.velocity, self._has_moved = shift / max(time - self._changed, 1e-3), True
        self._detail, self._changed = now, time
        return Step(shift, waited)


def needed(film: Iterable[tuple[float, Picture]]) -> Iterator[tuple[float, Picture]]:
    """The frames that are enough to count in, and one each second while the belt stands still."""
    belt, travel, last = Belt(), np.zeros(2), -np.inf
    for time, picture in film:
        step = belt.look(time, picture) if belt.is_due(time) else None
        travel += 0 if not step else STRIDE if step.shift is None else step.shift
        if abs(travel).max() >= ENOUGH or time - last >= 1:
            travel, last = np.zeros(2), time
            yield time, picture


def _detail_of(picture: Picture) -> Floats:
    """Without the light, which stays where it is."""
    scale = min((_PIXELS / (picture.size[0] * picture.size[1])) ** 0.5, 1)
    width, height = (max(round(side * scale), 1) for side in picture.size)
    grey = picture.grey((width, height)).astype(np.float32)
    smooth = _blurred(grey, 0.5)
    return smooth - _blurred(smooth, 2)


def _blurred(image: Floats, deviation: float = 1) -> Floats:
    down, across = (_blurring(side, deviation) for side in image.shape)
    return down @ image @ across.T


@lru_cache(16)
def _blurring(side: int, deviation: float) -> Floats:
    gaps = (np.arange(side)[:, None] - np.arange(side)) / deviation
    weights = np.exp(-np.square(gaps) / 2) * (abs(gaps) <= 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@lru_cache(4)
def _overlaps(side: int) -> tuple[Indices, Floats]:
    """The shifts along an axis, and for each, which pixels of the later frame both show."""
    shifts = np.arange(-int(_MOST_SHIFT * side), int(_MOST_SHIFT * side) + 1)
    sources = np.arange(side) - shifts[:, None]
    return shifts, ((sources >= 0) & (sources < side)).astype(np.float32)


def _shift(before: Floats, now: Floats, expected: Floats) -> Floats | None:
    (ys, rows), (xs, columns) = map(_overlaps, now.shape)
    padded = [16 * -(-2 * side // 16) for side in now.shape]  # a size that transforms quickly
    spectrum = np.fft.rfft2(now, padded) * np.fft.rfft2(before, padded).conj()
    products = np.fft.irfft2(spectrum, padded).take(ys, 0).take(xs, 1)
    late, early = (rows @ np.square(one) @ columns.T for one in (now, before))
    shared = np.sqrt(late * early[::-1, ::-1])
    whole = float(max(late.max(), early.max())) + 1e-6
    correlations = products / (shared + _LEAST_SHARED * whole)
    height, width = now.shape
    down, across = np.square(ys / height - expected[1]), np.square(xs / width - expected[0])
    surprise = (down[:, None] + across).astype(np.float32)
    merits = correlations - _SURPRISE * surprise / (surprise + STRIDE**2)
    row, column = np.unravel_index(merits.argmax(), merits.shape)
    if correlations[row, column] < _LEAST_CORRELATION:
        return None
    x, y = _peak(correlations[row], int(column)), _peak(correlations[:, column], int(row))
    return np.array([(xs[0] + x) / width, (ys[0] + y) / height])


def _peak(values: Floats, index: int) -> float:
    """Of the parabola through its neighbours."""
    if not 0 < index < len(values) - 1:
        return index
    left, middle, right = values[index - 1 : index + 2].tolist()
    return index + min(max((right - left) / max(4 * middle - 2 * (left + right), 1e-9), -0.5), 0.5)

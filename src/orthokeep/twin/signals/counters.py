"""A totalising counter's readings as flows."""

from typing import NamedTuple

_EARLY = 0.9  # of the time between two readings
_JITTER = 0.1  # of the largest rise, by which a counter may fall on an empty belt


class Span(NamedTuple):
    start: float
    end: float
    flow: float


class Totaliser:
    """What passed during a reset is not known. Nor is a counter that read zero for a while."""

    def __init__(self, every: float) -> None:
        self._every, self._largest = every, 0.0
        self._last: tuple[float, float] | None = None
        self._fell_from: float | None = None

    def add(self, time: float, kilograms: float) -> Span | None:
        start, before = self._last = self._last or (time, kilograms)
        rise = kilograms - before
        if rise < -_JITTER * self._largest:
            self._last, self._fell_from = (time, kilograms), before
            return None
        if time - start < _EARLY * self._every:
            return None
        self._last, fell_from = (time, kilograms), self._fell_from
        self._fell_from = None if rise else fell_from
        if fell_from is not None and kilograms >= fell_from:
            return None
        self._largest = max(self._largest, rise)
        return Span(start, time, rise / (time - start))

"""A totalising counter's readings as flows."""

from typing import NamedTuple

_EARLY = 0.9  # of the time between two readings
_JITTER = 0.1  # of the last rise, by which a counter may fall on an empty belt


class Span(NamedTuple):
    start: float
    end: float
    flow: float


class Totaliser:
    """What passed during a reset is not known. A counter that comes back was not reset."""

    def __init__(self, every: float) -> None:
        self._every, self._rise = every, 0.0
        self._last: tuple[float, float] | None = None  # time and kilograms, as is the next
        self._before_fall: tuple[float, float] | None = None

    def add(self, time: float, kilograms: float) -> Span | None:
        start, before = self._last = self._last or (time, kilograms)
        if kilograms - before < -_JITTER * self._rise:
            self._last, self._before_fall = (time, kilograms), self._last
            return None
        if time - start < _EARLY * self._every or (self._before_fall and kilograms <= before):
            return None
        if self._before_fall and kilograms >= self._before_fall[1]:
            start, before = self._before_fall
        self._last, self._before_fall = (time, kilograms), None
        self._rise = kilograms - before if kilograms > before else self._rise
        return Span(start, time, (kilograms - before) / (time - start))

"""Counts and masses for each period, and the gaps in which a camera was lost."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from typing_extensions import TypedDict

_LEAST_GAP, _GAP_INTERVALS = 2.0, 5  # seconds, and usual times between two frames


class Period(TypedDict):
    start: float  # seconds: into a file, or for a camera since 1970
    end: float
    counts: dict[str, int] | None  # None for a gap, as are the kilograms
    kg: dict[str, float] | None
    totals: dict[str, int]  # since the start


class Periods:
    """Each ends at a multiple of `every`, or where a gap begins or ends."""

    def __init__(
        self, every: float, masses: Mapping[str, float], classes: Callable[[], list[str]]
    ) -> None:
        self._every, self._masses, self._classes = every, masses, classes
        self._counts, self._totals = Counter[str](), Counter[str]()
        self._start: float | None = None
        self._last, self._interval, self._in_a_gap = 0.0, 0.0, False

    def until(self, time: float, *, lost: bool = False) -> Iterator[Period]:
        """Those that have ended by the time of a frame, or at which the camera is `lost`."""
        if self._start is None:
            self._start = self._last = time
        waited = time - self._last
        silent = self._interval and waited > max(_LEAST_GAP, _GAP_INTERVALS * self._interval)
        if (lost or silent) and not self._in_a_gap:
            yield from self._ended(self._last + min(self._interval, waited))
            self._in_a_gap = True
        yield from self._whole(time)
        if lost:
            return
        if self._in_a_gap:
            yield from self._ended(time)
        elif waited:
            self._interval += (waited - self._interval) * (0.1 if self._interval else 1)
        self._last, self._in_a_gap = time, False

    def add(self, names: list[str]) -> None:
        self._counts.update(names)

    def last(self, time: float | None = None) -> Iterator[Period]:
        """What is left. It ends with the last frame, or in a gap at `time`."""
        if self._start is None:
            return
        if self._in_a_gap:
            self._totals, self._counts = self._totals + self._counts, Counter()
            yield self._period(max(time or 0, self._start))
        else:
            yield self._period(self._last + self._interval)

    def _whole(self, time: float) -> Iterator[Period]:
        assert self._start is not None
        while (
            end := (math.floor(self._start / self._every + 1e-6) + 1) * self._every
        ) <= time + 1e-6:
            yield self._period(end)

    def _ended(self, time: float) -> Iterator[Period]:
        yield from self._whole(time)
        if self._start is not None and (time > self._start + 1e-6 or self._counts):
            yield self._period(time)

    def _period(self, end: float) -> Period:
        assert self._start is not None
        start, self._start, own, self._counts = self._start, end, self._counts, Counter()
        self._totals.update(own)
        names = [*dict.fromkeys([*self._classes(), *self._totals])]
        kg = {name: round(own[name] * mass, 6) for name, mass in self._masses.items()}
        return {
            "start": round(start, 3),
            "end": round(end, 3),
            "counts": None if self._in_a_gap else {name: own[name] for name in names},
            "kg": None if self._in_a_gap else kg,
            "totals": {name: self._totals[name] for name in names},
        }

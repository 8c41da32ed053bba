"""A scale's logged values as one flow for each of its intervals.

Many historians store a value only when it changes. Silence then means that it still holds, while
in any other log it means that nothing is known.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from orthokeep.twin.signals.counters import Span, Totaliser

_LATE = 1.5  # intervals, after which the next value is overdue
_OFTEN, _SEVERAL = 0.1, 3  # the share and the number of overdue values in a log of changes
_STEADY = 0.8  # the share of equal waits in a regular log, which may be slower than `every`
_LONGEST_HOLD = 12  # times the usual wait in such a log
_NOTHING = 0.1  # of the usual flow
_REGULAR = 4  # values of next to nothing in a row, which a log of changes would not have stored

Values = Mapping[float, float | None]  # by time. None is a bad one.


class Flow(NamedTuple):
    value: float
    held: bool = False
    deadband: float = 0


def flows_of(values: Values, every: int, end: float) -> dict[float, Flow]:
    """`end` is that of the whole log."""
    times = np.array(sorted(values))
    flows = np.array([values[time] for time in times], float)
    waits = np.diff(times, append=end)
    steps, counts = np.unique(waits.round(1), return_counts=True)
    slow = steps[counts.argmax()] if counts.max() > _STEADY * len(waits) > _SEVERAL else 0
    late, sizes = waits > _LATE * max(every, slow), abs(flows)
    holds = late & (sizes <= _NOTHING * np.nanquantile(sizes, 0.9))
    for index in np.flatnonzero(holds):
        before = slice(max(index + 1 - _REGULAR, 0), index)
        small = sizes[before] <= _NOTHING * np.nanquantile(sizes, 0.9)
        holds[index] = (small & ~late[before]).sum() < _REGULAR - 1
    between, deadband = late[:-1], 0.0
    if between.sum() > _OFTEN * len(between) and between.sum() >= min(_SEVERAL, len(between)):
        holds |= late & (waits <= _LONGEST_HOLD * np.median(waits[:-1]))
        changes = abs(np.diff(flows))
        least = changes[changes > 0].min(initial=np.inf)
        deadband = float(least) if least < np.nanmax(sizes) / 2 else 0  # or it shows only stops
    if not (holds.any() or slow > _LATE * every):
        return {time: Flow(value) for time, value in sorted(values.items()) if value is not None}
    ends = times + np.where(late & ~holds, every, waits)
    good = np.isfinite(flows)
    grid = _on_a_grid(map(Span, times[good], ends[good], flows[good]), every)
    return {time: one._replace(deadband=deadband) for time, one in grid.items()}


def counted_flows(kilograms: Values, every: int) -> dict[float, Flow]:
    counter = Totaliser(every)
    spans = (counter.add(t, total) for t, total in sorted(kilograms.items()) if total is not None)
    return _on_a_grid(filter(None, spans), every)


def _on_a_grid(spans: Iterable[Span], every: int) -> dict[float, Flow]:
    """The mean over each interval of which half is known."""
    starts, ends, flows = np.reshape([*spans], (-1, 3)).T
    if not len(starts):
        return {}
    grid, knots = np.arange(starts[0], ends[-1] + every, every), np.c_[starts, ends].ravel()

    def within(amounts: np.ndarray) -> np.ndarray:
        return np.diff(np.interp(grid, knots, np.c_[0 * amounts, amounts].ravel().cumsum()))

    seconds, masses = within(ends - starts), within(flows * (ends - starts))
    stored = np.diff(starts.searchsorted(grid)) > 0
    return {
        float(grid[n]): Flow(round(float(masses[n] / seconds[n]), 9), not stored[n])
        for n in np.flatnonzero(seconds >= every / 2)
    }

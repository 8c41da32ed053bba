"""A node's final estimates of the last hour, with which hand-sorted samples are compared."""

import math

from orthokeep.twin.estimate.aligning import widened
from orthokeep.twin.messages import Array, Record

HISTORY_SECONDS = 3600
_LEAST_COVERED = 0.75  # of a span, by the steps in the history


class Step(Record):
    """A final estimate, by material."""

    inlet: Array
    deviation: Array
    exits: Array  # (exits, materials)
    shares: Array


class HistoryState(Record):
    history: dict[int, Step] = {}  # by the step's number


class History:
    def __init__(self, state: HistoryState, seconds: int) -> None:
        self._state, self._seconds = state, seconds

    @property
    def end(self) -> int:
        """The time up to which there are estimates."""
        return (max(self._state.history) + 1) * self._seconds

    def add(self, number: int, step: Step) -> None:
        steps, oldest = self._state.history, number - HISTORY_SECONDS // self._seconds
        steps[number] = step
        self._state.history = {at: one for at, one in steps.items() if at > oldest}

    def over(self, start: float, end: float, materials: int) -> Step | None:
        """The mean of the steps over a span, if most of it is in the history."""
        steps, seconds = self._state.history, self._seconds
        first, last = math.floor(start / seconds), math.ceil(end / seconds)
        overlaps = {
            at: min(end, (at + 1) * seconds) - max(start, at * seconds)
            for at in steps
            if first <= at < last
        }
        if (covered := sum(overlaps.values())) < _LEAST_COVERED * (end - start):
            return None
        means = {
            key: sum(
                widened(getattr(steps[at], key), materials) * (overlap / covered)
                for at, overlap in overlaps.items()
            )
            for key in Step.model_fields
        }
        return Step.model_validate(means)

"""Estimating a variance from how surprising the readings are."""

from orthokeep.twin.messages import Record

_MEMORY_SECONDS = 7200


class Spread(Record):
    """A running mean of estimates of a variance, each weighted by its precision."""

    total: float = 0
    weight: float = 0

    def add(self, variance: float, precision: float, seconds: float) -> None:
        kept = 1 - seconds / _MEMORY_SECONDS
        self.total = kept * self.total + precision * variance
        self.weight = kept * self.weight + precision

    def deviation(self, guess: float, least: float) -> float:
        """It begins at the `guess`, whose variance may well be off by its own size."""
        variance = (self.total + guess**-2) / (self.weight + guess**-4)
        return max(variance, least**2) ** 0.5

"""The cumulative-sum (CUSUM) test, which flags a source whose residuals stay to one side."""

from orthokeep.twin.messages import Band, Event, Record

_SLACK = 0.8  # deviations by which a source may be off for good
_ALARM = 12.0  # of the cumulative sum beyond that
_LARGEST_RESIDUAL = 3.5  # so that a few wild readings raise no flag


class Cusum(Record):
    """Cumulative sums of residuals, above and below."""

    above: float = 0
    below: float = 0
    flagged: bool = False

    def after(self, residual: Band | None) -> "Cusum":
        """With one more residual. A flag stays until both sums are back at zero."""
        above, below = self.above, self.below
        if residual:
            z = min(max(residual[0] / residual[1], -_LARGEST_RESIDUAL), _LARGEST_RESIDUAL)
            above, below = (min(max(s - _SLACK, 0), 1.25 * _ALARM) for s in (above + z, below - z))
        flagged = max(above, below) > (0 if self.flagged else _ALARM)
        return Cusum(above=above, below=below, flagged=flagged)

    def event(self, source: str, cause: str) -> Event:
        """For a flag that has just changed. The `cause` is told if it was raised."""
        if self.flagged:
            return Event(kind="flagged", text=f"{source} {cause}")
        return Event(kind="cleared", text=f"{source} agrees with the plant again")


class CusumState(Record):
    """The state of a part that tests some sources, which go by the names in a node's status."""

    watches: dict[str, Cusum] = {}

    def flagged(self) -> list[str]:
        return [name for name, cusum in self.watches.items() if cusum.flagged]

"""All that a twin's nodes reported in a run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean

from orthokeep.io.files import StrPath, check_apart, check_writable
from orthokeep.io.tables import write_table
from orthokeep.plant.layout import Layout
from orthokeep.twin.messages import Event, Status
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.sources import Truth

Series = list[tuple[float, float]]  # times and values

_TABLES = "estimates", "totals", "scales", "residuals", "set-points", "loss", "events"


def check_outputs(out: Path, *inputs: StrPath | None) -> None:
    """Before a run that writes its tables and its report there."""
    check_writable(out / "report.html")
    check_apart([out / "report.html", *(out / f"{name}.csv" for name in _TABLES)], inputs)


class Logbook:
    def __init__(self, layout: Layout, truth: Truth, clock: Clock) -> None:
        self.clock = clock
        self.layout, self.truth, self.step = layout, truth, layout.twin.step
        self.statuses: dict[str, list[Status]] = {name: [] for name in layout.nodes}
        self.periods: list[int] = []
        self.final = 0.0  # the time up to which there are estimates

    def add(self, statuses: Mapping[str, Status]) -> None:
        for name, status in statuses.items():
            self.statuses[name].append(status)
            self.final = max(self.final, status.time + self.step)
        self.periods += {status.period for status in statuses.values()}

    def keep_last(self, seconds: float) -> None:
        self.periods = [one for one in self.periods if one > self.periods[-1] - seconds / self.step]
        for own in self.statuses.values():
            own[:] = [status for status in own if status.period >= self.periods[0]]

    def last(self) -> dict[str, Status]:
        return {name: own[-1] for name, own in self.statuses.items() if own}

    def estimates(self, node: str) -> list[Status]:
        """Without those of the time before the run."""
        return [s for s in self.statuses[node] if s.time >= (self.periods[0] - 1) * self.step]

    def true_flows(self, status: Status) -> dict[str, float]:
        return self.truth.get((status.node, int(status.time // self.step)), {})

    def set_points(self) -> dict[str, Series]:
        series = defaultdict[str, Series](list)
        for status in self._all():
            for key, value in status.set_points.items():
                series[f"{status.node}.{key}"].append((status.period * self.step, value))
        return series

    def losses(self) -> Series:
        sums = defaultdict[float, float](float)
        for status in self._all():
            if status.loss is not None:
                sums[status.period * self.step] += status.loss
        return sorted(sums.items())

    def first_and_last_loss(self) -> list[float]:
        values = [loss for _, loss in self.losses()]
        tenth = max(len(values) // 10, 1)
        return [fmean(values[:tenth]), fmean(values[-tenth:])] if values else []

    def flagged(self) -> list[str]:
        return [
            f"{status.node}.{sensor}"
            for status in self.last().values()
            for sensor in status.flagged
        ]

    def events(self) -> list[tuple[int, str, Event]]:
        found = [(s.period * self.step, s.node, event) for s in self._all() for event in s.events]
        return sorted(found, key=lambda one: one[0])

    def write_tables(self, out: Path) -> None:
        estimates = [status for node in self.statuses for status in self.estimates(node)]
        write_table(
            out / "estimates.csv",
            ["time", "node", "material", "flow", "deviation", "true"],
            (
                [s.time, s.node, name, *_rounded(*band, self.true_flows(s).get(name))]
                for s in estimates
                for name, band in s.flows.items()
            ),
        )
        write_table(
            out / "totals.csv",
            ["time", "clock", "node", "flow", "deviation", "low", "high"],
            (
                [s.time, self.clock.stamp(s.time), s.node, *_rounded(*s.total, *band_of(*s.total))]
                for s in estimates
            ),
        )
        write_table(
            out / "scales.csv",
            ["time", "clock", "node", "gain", "deviation", "noise"],
            (
                [s.time, self.clock.stamp(s.time), s.node, *_rounded(*s.gain, s.noise)]
                for s in estimates
                if s.gain
            ),
        )
        write_table(
            out / "residuals.csv",
            ["time", "sensor", "residual", "deviation", "flagged"],
            (
                [s.time, f"{s.node}.{name}", *_rounded(*band), name in s.flagged]
                for s in estimates
                for name, band in s.residuals.items()
            ),
        )
        rows = ([t, name, *_rounded(u)] for name, own in self.set_points().items() for t, u in own)
        write_table(out / "set-points.csv", ["time", "set_point", "value"], rows)
        write_table(out / "loss.csv", ["time", "loss"], (_rounded(*one) for one in self.losses()))
        events = ([time, node, event.kind, event.text] for time, node, event in self.events())
        write_table(out / "events.csv", ["time", "node", "kind", "text"], events)

    def _all(self) -> Iterator[Status]:
        return (status for own in self.statuses.values() for status in own)


def band_of(mean: float, deviation: float) -> tuple[float, float]:
    """In which a flow lies with 95% probability."""
    return max(mean - 1.96 * deviation, 0), mean + 1.96 * deviation


def _rounded(*values: float | None) -> list[float | None]:
    return [None if value is None else round(value, 6) for value in values]

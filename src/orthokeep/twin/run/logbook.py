"""All that a twin's nodes reported in a run, and the stops and the gaps that it shows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from orthokeep.plant.description import KG_PER_SECOND, Feed
from orthokeep.plant.layout import Layout
from orthokeep.twin.messages import Event, Status
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.sources import Truth

Series = list[tuple[float, float]]  # times and values

_BRIDGED = 30  # seconds without readings, or one step, over which the estimates still count
_SILENT_READINGS = 3
_WILD = 8  # times both the estimate and all that the plant expects


class Logged(NamedTuple):
    time: float
    node: str  # none for the whole plant
    event: Event


class Logbook:
    """It is about the time from `start` to `end`, and may hold a little on either side."""

    def __init__(
        self, layout: Layout, truth: Truth, clock: Clock, start: float, end: float = math.inf
    ) -> None:
        self.clock, self.start, self._end = clock, start, end
        self.layout, self.truth, self.step = layout, truth, layout.twin.step
        self.statuses: dict[str, list[Status]] = {name: [] for name in layout.nodes}
        self.logged: list[Logged] = []
        self.final = start  # the time up to which there are estimates
        self.measured: set[float] = set()  # the steps of which any sensor told
        self.blind = not any(one.field != "set_points" for one in layout.signals().values())
        feeds = (node for node in layout.nodes.values() if isinstance(node, Feed))
        self._expected = sum(sum(feed.expected.values()) for feed in feeds)
        self._since: dict[tuple[str, str], float] = {}  # of the silences and stops that go on
        self._told: set[tuple[str, str]] = set()

    @property
    def end(self) -> float:
        return min(self._end, self.final)

    @property
    def bridged(self) -> float:
        return max(_BRIDGED, self.step)

    def add(self, statuses: Mapping[str, Status]) -> list[Logged]:
        """Returns what has happened. An outage or a stop joins its node's own events."""
        if not statuses:
            return []
        last, found = self.final, list[Logged]()
        for status in statuses.values():
            self._drop_if_wild(status)
            found += (Logged(status.period * self.step, status.node, one) for one in status.events)
            self.keep(status)
        if self.start < self.final - self.step / 2 < self._end + self.step / 2:
            for one in self._episodes(statuses, last):
                statuses.get(one.node, status).events.append(one.event)
                found.append(one)
        self.logged += found
        return found

    def finish(self, statuses: Mapping[str, Status]) -> None:
        """Of a period after the last readings, which only makes an earlier step final."""
        for status in statuses.values():
            status.events = [one for one in status.events if one.kind not in ("held", "outage")]
        self.add(statuses)

    def keep(self, status: Status) -> None:
        self.statuses[status.node].append(status)
        self.final = max(self.final, status.time + self.step)
        if status.reading or status.filmed or self.blind:
            self.measured.add(status.time)

    def between(self, start: float, end: float = math.inf) -> "Logbook":
        part = Logbook(self.layout, self.truth, self.clock, start, min(end, self._end))
        margin = max(node.lag() for node in self.layout.nodes.values()) + self.step
        for status in self._all():
            if start - margin <= status.time < end:
                part.keep(status)
        part.logged = [one for one in self.logged if start <= one.time < end]
        part.final, part._since, part._told = self.final, self._since, self._told
        return part

    def _drop_if_wild(self, status: Status) -> None:
        """Such as a register that has overflowed. The estimate has given it no weight either."""
        most = max(self._expected, status.total[0])
        if status.reading and abs(status.reading[0]) > _WILD * most > 0:
            unit = self.layout.twin.unit
            flow, status.reading = status.reading[0] / KG_PER_SECOND[unit], None
            text = f"{status.node}.scale read {flow:.4g} {unit}, which cannot be and is left out"
            status.events.append(Event(kind="refused", text=text))

    def _episodes(self, statuses: Mapping[str, Status], last: float) -> Iterator[Logged]:
        time = self.final - self.step
        if last > self.start and time - last > self.bridged:
            yield Logged(
                last, "", Event(kind="outage", text=f"the twin was away {_span(last, time)}")
            )
        gap = time not in self.measured
        texts = "a gap begins: no usable readings come", "readings come again, after a gap"
        yield from self._episode("", gap, self.bridged, ("outage", "outage"), texts)
        for name, status in statuses.items() if not gap else ():
            if scale := self.layout.nodes[name].scale:
                patience = max(_SILENT_READINGS * max(scale.every, self.step), self.bridged)
                texts = f"{name}.scale gives no readings", f"{name}.scale reads again, after none"
                silent = not (status.reading or "scale" in status.residuals)
                yield from self._episode(name, silent, patience, ("outage", "outage"), texts)
            texts = f"{name} stands still", f"{name} runs again, after standing"
            yield from self._episode(name, status.stopped, 0, ("stop", "start"), texts)

    def _episode(
        self,
        node: str,
        holds: bool,
        patience: float,
        kinds: tuple[str, str],
        texts: tuple[str, str],
    ) -> Iterator[Logged]:
        """The events at the start and the end of something that lasts longer than `patience`."""
        key, time = (node, kinds[0]), self.final - self.step
        start = self._since.setdefault(key, time) if holds else self._since.pop(key, time)
        if holds and key not in self._told and self.final - start > patience:
            self._told.add(key)
            yield Logged(start, node, Event.model_validate({"kind": kinds[0], "text": texts[0]}))
        elif not holds and key in self._told:
            self._told.remove(key)
            text = f"{texts[1]} {_span(start, time)}"
            yield Logged(time, node, Event.model_validate({"kind": kinds[1], "text": text}))

    def runs(self) -> list[tuple[float, float]]:
        """The spans of time that have readings. Between them are the gaps."""
        runs: list[tuple[float, float]] = []
        for time in sorted(one for one in self.measured if self.start - self.step < one < self.end):
            start = max(time, self.start)
            if start - (runs[-1][1] if runs else self.start) <= self.bridged:
                start = runs.pop()[0] if runs else start
            runs.append((start, min(time + self.step, self.end)))
        return runs

    def gaps(self) -> list[tuple[float, float]]:
        edges = [self.start, *(time for run in self.runs() for time in run), self.end]
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a > 1e-6]

    def estimates(self, node: str) -> list[Status]:
        """Of its time, without those in a gap, which are only guesses."""
        runs, own = iter(self.runs()), []
        start, end = next(runs, (math.inf, math.inf))
        for status in self.statuses[node]:
            while status.time >= end:
                start, end = next(runs, (math.inf, math.inf))
            own += [status] * (status.time + self.step > start)
        return own

    def seconds_of(self, status: Status) -> float:
        """Of its step, that lie within the book's time."""
        return min(status.time + self.step, self.end) - max(status.time, self.start)

    def advised(self, node: str) -> list[Status]:
        """Without the periods after a recording's end, which only finish its estimates."""
        return [one for one in self.statuses[node] if (one.period - 1) * self.step < self._end]

    def last(self) -> dict[str, Status]:
        return {name: own[-1] for name in self.statuses if (own := self.advised(name))}

    def true_flows(self, status: Status) -> dict[str, float]:
        return self.truth.get((status.node, int(status.time // self.step)), {})

    def set_points(self) -> dict[str, Series]:
        series = defaultdict[str, Series](list)
        for status in (one for node in self.statuses for one in self.advised(node)):
            for key, value in status.set_points.items():
                series[f"{status.node}.{key}"].append((status.period * self.step, value))
        return series

    def losses(self) -> Series:
        sums = defaultdict[float, float](float)
        for status in (one for node in self.statuses for one in self.advised(node)):
            if status.loss is not None:
                sums[status.period * self.step] += status.loss
        return sorted(sums.items())

    def first_and_last_loss(self) -> list[float]:
        values = [loss for _, loss in self.losses()]
        tenth = max(len(values) // 10, 1)
        return [fmean(values[:tenth]), fmean(values[-tenth:])] if values else []

    def flagged(self) -> list[str]:
        return [f"{one.node}.{sensor}" for one in self.last().values() for sensor in one.flagged]

    def events(self) -> list[Logged]:
        return sorted(self.logged, key=lambda one: one.time)

    def _all(self) -> Iterator[Status]:
        return (status for own in self.statuses.values() for status in own)


def _span(start: float, end: float) -> str:
    return f"from {start:.0f} to {end:.0f} s"

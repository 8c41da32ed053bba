"""Recorded readings and hand sorts, as historians and spreadsheets export them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timezone, tzinfo
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from orthokeep.errors import InputError, listing, validating, warn
from orthokeep.io.tables import Row, Table, is_number, read_table
from orthokeep.plant.description import KG_PER_SECOND, Description, Feed
from orthokeep.twin.messages import Reading, Sample
from orthokeep.twin.run.cameras import Videos
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.sources import Truth

_OTHER_NAMES = {
    "time": ("timestamp", "time stamp", "datetime", "date time", "date/time", "date_time", "ts"),
    "tag": ("tagname", "tag name", "tag_name", "signal", "name"),
    "value": ("val",),
    "quality": ("status",),
    "unit": ("units", "uom"),
}
_FLOWS = KG_PER_SECOND | dict.fromkeys(("tph", "t/hr", "tonnes/h"), KG_PER_SECOND["t/h"])
_FLOWS |= {"kg/hr": KG_PER_SECOND["kg/h"], "g/s": 1e-3, "t/d": 1000 / 86_400}
_MASSES = {"kg": 1, "g": 1e-3, "t": 1e3}
_NO_VALUE = {-999, -999.9, -9999, -99999, 99999, 999999}  # which loggers write for "none"
_FAR = 2.0  # times more or less than expected


class _Cell(NamedTuple):
    row: Row
    time: float
    signal: str
    column: str
    unit: str


class Recorded:
    """A column for each signal, or a row for each value. Dates count from the first row's."""

    def __init__(self, path: Path, plant: Description) -> None:
        self._plant, signals = plant, plant.signals()
        self._spellings = {other: name for name, own in _OTHER_NAMES.items() for other in own}
        self._spellings |= {name.lower(): name for name in signals}
        self._spellings |= {tag.lower(): name for name, tag in plant.tags.items()}
        table = read_table(
            path, ["time"], lambda name: self._spellings.get(name, name), any_unit=True
        )
        table = _with_whole_times(_with_its_row_of_units(table))
        times, self.clock = _times(table, plant)
        self.series = defaultdict[str, dict[float, float]](dict)  # by signal and time
        self.readings: list[Reading] = []
        bad, cells = Counter[str](), self._long if "tag" in table.columns else self._wide
        for row, time, signal, column, unit in cells(table, times):
            if (
                not is_number(text := row.cells[column])
                or (value := table.number(row, column)) in _NO_VALUE
            ):
                bad[text[:20]] += 1
                continue
            node, field, key = signals[signal]
            value *= 1 if field == "set_points" else _factor(table, signal, unit or plant.twin.unit)
            if self.series[signal].setdefault(time, value) != value:
                raise table.error(row, f"{signal} has another value at the same time")
            with validating(f"{path}: line {row.line}"):
                content = {"node": node, "time": time, field: {key: value} if key else value}
                self.readings.append(Reading.model_validate(content))
        if not self.readings:
            raise InputError(f"{path}: has no readings of {listing(signals)}")
        if bad:
            warn(
                f"{path}: skipped values that are no readings: {bad.total()}, "
                f"such as {listing(bad, 3)}"
            )
        for doubt in doubts_about(plant, self.series):
            warn(f"{path}: {doubt}")
        self.readings.sort(key=lambda reading: -reading.time)
        self.start, self.end = self.readings[-1].time, self.readings[0].time + 1
        self.truth: Truth = {}
        self._videos = Videos(plant, self.clock, self.start)

    @property
    def origin(self) -> float | None:
        return self.clock.origin

    def until(self, time: int) -> list[Reading | Sample]:
        due: list[Reading | Sample] = [*self._videos.until(time)]
        while self.readings and self.readings[-1].time < time:
            due.append(self.readings.pop())
        return due

    def _wide(self, table: Table, times: Sequence[float]) -> Iterator[_Cell]:
        signals = self._plant.signals()
        known = [name for name in table.columns if name in signals]
        self._say_skipped(table, "columns", [n for n in table.columns if n not in {"time", *known}])
        for row, time in zip(table.rows, times, strict=True):
            for name in (name for name in known if row.cells.get(name)):
                yield _Cell(row, time, name, name, table.units.get(name, ""))

    def _long(self, table: Table, times: Sequence[float]) -> Iterator[_Cell]:
        if "value" not in table.columns:
            raise InputError(f"{table.path}: has a column of tags, and needs one named value")
        signals, others, doubtful = self._plant.signals(), dict[str, None](), 0
        qualities = {row.cells.get("quality", "") for row in table.rows}
        # OPC's classic codes call 192 good and 0 bad. In OPC UA, 0 is good.
        good = re.compile(r"(good.*|ok|192|)" if "192" in qualities else r"(good.*|ok|0|)", re.I)
        for row, time in zip(table.rows, times, strict=True):
            tag = table.text(row, "tag")
            if (signal := self._spellings.get(tag.lower(), "")) not in signals:
                others[tag] = None
            elif not good.fullmatch(row.cells.get("quality", "")):
                doubtful += 1
            elif row.cells.get("value"):
                yield _Cell(
                    row,
                    time,
                    signal,
                    "value",
                    row.cells.get("unit") or table.units.get("value", ""),
                )
        self._say_skipped(table, "tags", [*others])
        if doubtful:
            warn(f"{table.path}: skipped values whose quality is not good: {doubtful}")

    def _say_skipped(self, table: Table, what: str, names: list[str]) -> None:
        if names:
            warn(
                f"{table.path}: skipped {what} that the plant does not have: {listing(names)}; its "
                "[tags] can say what they are"
            )


def doubts_about(plant: Description, series: dict[str, dict[float, float]]) -> Iterator[str]:
    """What suggests that the plant file does not fit these readings."""
    unit, step = plant.twin.unit, plant.twin.step
    unread = [
        n for n, one in plant.signals().items() if one.field != "camera" and not series.get(n)
    ]
    if unread:
        yield f"has no readings of {listing(unread)}"
    gaps, uneven = {}, {}
    for name, node in plant.nodes.items():
        if not node.scale or len(own := series.get(f"{name}.scale", {})) < 3:
            continue
        gaps[name] = gap = median(b - a for a, b in pairwise(sorted(own)))
        if abs(gap / node.scale.every - 1) > 0.25:
            uneven[name] = (
                f"{name}.scale comes every {gap:.3g} s, and its `every` is {node.scale.every}"
            )
        if isinstance(node, Feed) and (expected := sum(node.expected.values())):
            flow = sorted(own.values())[3 * len(own) // 4]  # which stops do not lower
            if not 1 / _FAR < flow / expected < _FAR:
                flow, expected = (one / KG_PER_SECOND[unit] for one in (flow, expected))
                yield (
                    f"{name}.scale reads about {flow:.3g} {unit}, and {expected:.3g} is "
                    "expected; check the unit"
                )
    yield from [*uneven.values()][:1]
    if gaps and (least := min(gaps.values())) > 1.25 * step:
        yield (
            f"its readings are {least:.3g} s apart, so a step of {step} s only costs time; "
            "raise twin.step"
        )


def _with_its_row_of_units(table: Table) -> Table:
    first, *others = table.rows
    if not others or any(re.search(r"\d\d|^[\d.,+-]*\d$", one) for one in first.cells.values()):
        return table
    units = {name: one.strip("()[] ").lower() for name, one in first.cells.items() if one}
    return replace(table, rows=others, units=table.units | units)


def _with_whole_times(table: Table) -> Table:
    """Some exports have the date in a column of its own."""
    if "date" not in table.columns:
        return table
    rows = [
        Row(row.line, row.cells | {"time": f"{table.text(row, 'date')} {table.text(row, 'time')}"})
        for row in table.rows
    ]
    return replace(table, rows=rows, columns=[name for name in table.columns if name != "date"])


def _times(table: Table, plant: Description) -> tuple[list[float], Clock]:
    zone: tzinfo | None = plant.twin.zone
    unit = table.units.get("time", "s")
    rows, dated = table.seconds(["time"], zone if unit != "utc" else timezone.utc)
    times, first = [time for (time,) in rows], table.rows[0].cells["time"]
    if not dated and unit not in ("s", "sec", "seconds"):
        raise InputError(f"{table.path}: its times are in {unit}; give seconds, or dates")
    if not dated:
        return times, Clock()
    if is_number(first) or unit == "utc":
        zone = zone or timezone.utc
    # Seconds since 1970 are seconds like any others, and stay as they are.
    origin = (
        0 if is_number(first) and table.number(table.rows[0], "time") == times[0] else min(times)
    )
    return [time - origin for time in times], Clock(origin, zone or table.own_zone("time", zone))


def _factor(table: Table, signal: str, unit: str) -> float:
    if (factor := _FLOWS.get(unit.lower().replace(" ", ""))) is None:
        raise InputError(
            f"{table.path}: {signal} is in {unit}, which is not one of {listing(_FLOWS)}"
        )
    return factor


def read_samples(path: Path, layout: Description, origin: float | Clock | None) -> list[Sample]:
    """`origin` is the run's clock, or only the date at which its time is zero.

    Times that name no zone are in that of the clock.
    """
    clock = origin if isinstance(origin, Clock) else Clock(origin, layout.twin.zone)
    table = read_table(path, ["node", "start", "end", "material", "mass"], any_unit=True)
    if (kilograms := _MASSES.get(table.units.get("mass", "kg"))) is None:
        raise InputError(f"{path}: mass is in {table.units['mass']}, not {listing(_MASSES)}")
    spans, dated = table.seconds(["start", "end"], clock.zone)
    if dated and clock.origin is None:
        raise InputError(f"{path}: has dates or clock times, but the run counts in seconds")
    if dated and isinstance(origin, Clock) and not clock.zone and table.own_zone("start", None):
        raise InputError(f"{path}: names a time zone, and the readings do not; set twin.timezone")
    samples: dict[str, Sample] = {}
    for row, span in zip(table.rows, spans, strict=True):
        node, material = table.text(row, "node"), table.text(row, "material")
        if node not in layout.nodes:
            raise table.error(row, f"no node is named {node!r}; there are {listing(layout.nodes)}")
        start, end = (time - (clock.origin or 0) * dated for time in span)
        if start < 0:
            raise table.error(row, "it starts before the readings do")
        with validating(f"{path}: line {row.line}"):
            masses = {material: kilograms * table.number(row, "mass")}
            one = Sample(node=node, start=start, end=end, masses=masses)
        if (first := samples.setdefault(one.name, one)) is not one:
            if material in first.masses:
                raise table.error(row, f"{one.name} lists {material} twice")
            first.masses |= one.masses
    return sorted(samples.values(), key=lambda sample: sample.end)

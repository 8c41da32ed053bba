"""Recorded readings and hand sorts, as historians and spreadsheets export them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta, timezone, tzinfo
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from orthokeep.errors import InputError, listing, validating, warn
from orthokeep.io.tables import Row, Table, is_amount, is_number, read_table
from orthokeep.io.times import LoggedZone
from orthokeep.plant.description import KG_PER_SECOND, KILOGRAMS, Description, Feed
from orthokeep.twin.messages import Reading, Sample
from orthokeep.twin.run.cameras import Videos
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.series import Flow, Values, counted_flows, flows_of
from orthokeep.twin.run.sources import Truth

_OTHER_NAMES = {
    "time": (
        *("timestamp", "time stamp", "datetime", "date time", "date/time", "date_time", "ts"),
        *("t_stamp", "timestring", "zeit", "uhrzeit", "zeitstempel"),
    ),
    "date": ("datum",),
    "tag": ("tagname", "tag name", "tag_name", "signal", "name", "varname", "tagpath"),
    "value": ("val", "varvalue", "wert"),
    "quality": ("status",),
    "unit": ("units", "uom", "einheit"),
}
_FLOWS = KG_PER_SECOND | dict.fromkeys(("tph", "t/hr", "tonnes/h"), KG_PER_SECOND["t/h"])
_FLOWS |= {"kg/hr": KG_PER_SECOND["kg/h"], "g/s": 1e-3, "t/d": 1000 / 86_400}
_NO_VALUE = {-999, -999.9, -9999, -99999, 99999, 999999}  # which loggers write for "none"
_FAR = 2.0  # times more or less than expected
_WINCC_DAY, _WINCC_START = 1e6, datetime(1899, 12, 30)  # of its column Time_ms


class _Cell(NamedTuple):
    row: Row
    time: float
    signal: str
    column: str
    is_good: bool = True


class Recorded:
    """A column for each signal, or a row for each value. Dates count from the first row's.

    Attributes:
        series: The values by signal and time, with a scale's as a flow for each of its intervals.
    """

    def __init__(self, path: Path, plant: Description) -> None:
        self._plant, signals = plant, plant.signals()
        self._spellings = {other: name for name, own in _OTHER_NAMES.items() for other in own}
        self._spellings |= {name.lower(): name for name in signals}
        self._spellings |= {tag.lower(): name for name, tag in plant.tags.items()}
        table = read_table(
            path, ["time"], lambda name: self._spellings.get(name, name), any_unit=True
        )
        table = _with_whole_times(_with_its_row_of_units(_without_winccs_own(table)))
        times, self.clock = _times(table, plant)
        self._counters: dict[str, bool] = {}  # whether a scale's values are kilograms, not flows
        stored = self._values(table, times)
        self.series, self.readings = dict[str, dict[float, float]](), list[Reading]()
        for signal, values in stored.items():
            node, field, key = signals[signal]
            flows = self._flows(signal, values, max(times))
            self.series[signal] = {time: one.value for time, one in flows.items()}
            with validating(f"{path}: {signal}"):
                for time, (value, held, deadband) in flows.items():
                    content = {"node": node, "time": time, field: {key: value} if key else value}
                    content |= {"held": held, "deadband": deadband}
                    self.readings.append(Reading.model_validate(content))
        if not self.readings:
            raise InputError(f"{path}: has no readings of {listing(signals)}")
        # A log of changes has no interval of its own. A regular one keeps its times.
        regular = {name: own for name, own in stored.items() if _is_regular(own)}
        judged = {
            n: own for n, own in self.series.items() if n not in regular or self._counters.get(n)
        }
        given = {n: {t: v for t, v in own.items() if v is not None} for n, own in regular.items()}
        for doubt in doubts_about(plant, given | judged):
            warn(f"{path}: {doubt}")
        self.readings.sort(key=lambda reading: -reading.time)
        self.start = self.readings[-1].time
        self.end = max(max(own) + self._every(name) for name, own in self.series.items() if own)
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

    def _every(self, signal: str) -> int:
        return scale.every if (scale := self._plant.scale_of(signal)) else 1

    def _flows(self, signal: str, values: Values, last: float) -> dict[float, Flow]:
        good = {time: Flow(value) for time, value in values.items() if value is not None}
        if not (good and self._plant.scale_of(signal)):
            return good
        if self._counters[signal]:
            return counted_flows(values, self._every(signal))
        return flows_of(values, self._every(signal), last + self._every(signal))

    def _values(self, table: Table, times: Sequence[float]) -> dict[str, dict[float, float | None]]:
        """In kg/s, or for a counter in kg."""
        values, bad = defaultdict[str, dict[float, float | None]](dict), Counter[str]()
        for cell in (self._long if "tag" in table.columns else self._wide)(table, times):
            own, value = values[cell.signal], self._value(table, cell) if cell.is_good else None
            if cell.is_good and value is None:
                bad[cell.row.cells[cell.column][:20]] += 1
            if own.get(cell.time) is None:
                own[cell.time] = value
            elif value not in (None, own[cell.time]):
                hint = "; if the clocks went back, set twin.timezone" * (not self.clock.zone)
                raise table.error(
                    cell.row, f"{cell.signal} has another value at the same time{hint}"
                )
        if bad:
            skipped = f"{bad.total()}, such as {listing(bad, 3)}"
            warn(f"{table.path}: skipped values that are no readings: {skipped}")
        return values

    def _value(self, table: Table, cell: _Cell) -> float | None:
        if not is_amount(cell.row.cells[cell.column]):
            return None
        value, unit = table.amount(cell.row, cell.column)
        if not (scale := self._plant.scale_of(cell.signal)) and ".camera." not in cell.signal:
            return None if value in _NO_VALUE else value
        usual = (scale and scale.counter) or self._plant.twin.unit
        unit = (cell.row.cells.get("unit") or unit or usual).lower().replace(" ", "")
        if unit not in (known := _FLOWS | KILOGRAMS if scale else _FLOWS):
            cause = f"{cell.signal} is in {unit}, which is not one of {listing(known, 20)}"
            raise InputError(f"{table.path}: {cause}")
        if self._counters.setdefault(cell.signal, unit in KILOGRAMS) != (unit in KILOGRAMS):
            raise table.error(cell.row, f"{cell.signal} has both flows and running totals")
        return None if value in _NO_VALUE else value * known[unit]

    def _wide(self, table: Table, times: Sequence[float]) -> Iterator[_Cell]:
        signals = self._plant.signals()
        known = [name for name in table.columns if name in signals]
        self._say_skipped(table, "columns", [n for n in table.columns if n not in {"time", *known}])
        for row, time in zip(table.rows, times, strict=True):
            yield from (_Cell(row, time, name, name) for name in known if row.cells.get(name))

    def _long(self, table: Table, times: Sequence[float]) -> Iterator[_Cell]:
        if "value" not in table.columns:
            raise InputError(f"{table.path}: has a column of tags, and needs one named value")
        signals, others, doubtful = self._plant.signals(), dict[str, None](), 0
        qualities = {row.cells.get("quality", "") for row in table.rows}
        # OPC's classic codes call 192 good and 0 bad. In OPC UA, 0 is good. WinCC's valid is 1.
        good = re.compile(r"(good.*|ok|192|)" if "192" in qualities else r"(good.*|ok|0|)", re.I)
        for row, time in zip(table.rows, times, strict=True):
            if (tag := table.text(row, "tag")) == "$RT_OFF$":  # Nothing holds beyond it.
                yield from (_Cell(row, time, name, "value", False) for name in signals)
            elif (signal := self._spellings.get(tag.lower(), "")) not in signals:
                others[tag] = None
            elif row.cells.get("validity", "1") != "1" or not good.fullmatch(
                row.cells.get("quality", "")
            ):
                doubtful += 1
                yield _Cell(row, time, signal, "value", False)
            elif row.cells.get("value"):
                yield _Cell(row, time, signal, "value")
        self._say_skipped(table, "tags", [*others])
        if doubtful:
            warn(f"{table.path}: skipped values whose quality is not good: {doubtful}")

    def _say_skipped(self, table: Table, what: str, names: list[str]) -> None:
        if names:
            warn(
                f"{table.path}: skipped {what} that the plant does not have: {listing(names)}; its "
                "[tags] can say what they are"
            )


def _is_regular(values: Values) -> bool:
    waits = Counter(round(b - a, 1) for a, b in pairwise(sorted(values)))
    return 2 * max(waits.values(), default=1) > waits.total()


def doubts_about(plant: Description, series: Mapping[str, Mapping[float, float]]) -> Iterator[str]:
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


def _without_winccs_own(table: Table) -> Table:
    """Its rows of notes go. Its count of days settles whether the day or the month comes first."""
    rows = [r for r in table.rows if not re.fullmatch(r"\$RT_(?!OFF)\w+\$", r.cells.get("tag", ""))]
    if not rows:
        raise InputError(f"{table.path}: has no rows below its header")
    if is_number(count := rows[0].cells.get("time_ms", "")) and len(count) > 9:
        with suppress(OverflowError):
            day = (_WINCC_START + timedelta(table.number(rows[0], "time_ms") / _WINCC_DAY)).day
            if first := re.match(r"\d\d?(?=\D)", table.text(rows[0], "time")):
                table = replace(table, day_first=(int(first[0]) == day,))
    return replace(table, rows=rows)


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


def read_samples(path: Path, layout: Description, origin: float | Clock | None) -> list[Sample]:
    """`origin` is the run's clock, or only the date at which its time is zero.

    Times that name no zone are in that of the clock.
    """
    clock = origin if isinstance(origin, Clock) else Clock(origin, layout.twin.zone)
    table = read_table(path, ["node", "start", "end", "material", "mass"], any_unit=True)
    spans, dated = table.seconds(["start", "end"], clock.zone)
    if dated and clock.origin is None:
        raise InputError(f"{path}: has dates or clock times, but the run counts in seconds")
    if dated and isinstance(origin, Clock) and not clock.zone and table.own_zone("start", None):
        raise InputError(f"{path}: names a time zone, and the readings do not; set twin.timezone")
    local = not (layout.twin.zone or is_number(table.rows[0].cells["start"]))
    if dated and local and _is_utc(clock) and not table.own_zone("start", None):
        raise InputError(
            f"{path}: names no time zone, and the readings are in UTC; set twin.timezone"
        )
    samples: dict[str, Sample] = {}
    for row, span in zip(table.rows, spans, strict=True):
        node, material = table.text(row, "node"), table.text(row, "material")
        if node not in layout.nodes:
            raise table.error(row, f"no node is named {node!r}; there are {listing(layout.nodes)}")
        start, end = (time - (clock.origin or 0) * dated for time in span)
        if start < 0:
            raise table.error(row, "it starts before the readings do")
        mass, unit = table.amount(row, "mass")
        if (kilograms := KILOGRAMS.get(unit or "kg")) is None:
            raise table.error(row, f"mass is in {unit}, not {listing(KILOGRAMS)}")
        with validating(f"{path}: line {row.line}"):
            masses = {material: kilograms * mass}
            one = Sample(node=node, start=start, end=end, masses=masses)
        if (first := samples.setdefault(one.name, one)) is not one:
            if material in first.masses:
                raise table.error(row, f"{one.name} lists {material} twice")
            first.masses |= one.masses
    return sorted(samples.values(), key=lambda sample: sample.end)


def _is_utc(clock: Clock) -> bool:
    """By a log's word, and not because this machine's clock is."""
    return isinstance(clock.zone, timezone | LoggedZone) and not clock.at(0).utcoffset()

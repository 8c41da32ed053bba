"""A run's CSV files."""

from collections.abc import Iterator
from pathlib import Path

from orthokeep.io.files import StrPath, check_apart, check_writable
from orthokeep.io.tables import write_table
from orthokeep.twin.messages import Band, Status
from orthokeep.twin.run import summary
from orthokeep.twin.run.logbook import Logbook
from orthokeep.twin.run.summary import band_of
from orthokeep.twin.run.totals import Totals

_TABLES = "estimates", "totals", "scales", "residuals", "set-points", "loss", "events", "summary"
_SUMMARY = "kind", "time", "node", "material", "value", "low", "high", "unit", "had_data", "text"


def check_outputs(out: Path, *inputs: StrPath | None) -> None:
    """Before a run that writes its tables and its report there."""
    check_writable(out / "report.html")
    check_apart([out / "report.html", *(out / f"{name}.csv" for name in _TABLES)], inputs)


def write_tables(book: Logbook, totals: Totals, out: Path) -> None:
    """The flows add up to the `totals`."""
    estimates = [status for node in book.statuses for status in book.estimates(node)]
    places, stamp = {name: n for n, name in enumerate(totals.materials)}, book.clock.stamp

    def closed(status: Status, band: Band, place: int = -1) -> Band:
        return band[0] * float(totals[status.node].factors[place]), band[1]

    write_table(
        out / "estimates.csv",
        ["time", "node", "material", "flow", "deviation", "true"],
        (
            [s.time, s.node, n, *_rounded(*closed(s, band, places[n]), book.true_flows(s).get(n))]
            for s in estimates
            for n, band in s.flows.items()
        ),
    )
    write_table(
        out / "totals.csv",
        ["time", "clock", "node", "flow", "deviation", "low", "high"],
        (
            [s.time, stamp(s.time), s.node, *_rounded(*band, *band_of(*band))]
            for s in estimates
            for band in [closed(s, s.total)]
        ),
    )
    write_table(
        out / "scales.csv",
        ["time", "clock", "node", "gain", "deviation", "noise", "zero"],
        (
            [s.time, stamp(s.time), s.node, *_rounded(*s.gain, s.noise, s.zero)]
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
    rows = ([t, name, *_rounded(u)] for name, own in book.set_points().items() for t, u in own)
    write_table(out / "set-points.csv", ["time", "set_point", "value"], rows)
    write_table(out / "loss.csv", ["time", "loss"], (_rounded(*one) for one in book.losses()))
    events = ([t, node, one.kind, one.text, stamp(t)] for t, node, one in book.events())
    write_table(out / "events.csv", ["time", "node", "kind", "text", "clock"], events)
    write_summary(book, totals, out / "summary.csv")


def write_summary(book: Logbook, totals: Totals, path: Path) -> None:
    write_table(path, _SUMMARY, ([row.get(key) for key in _SUMMARY] for row in _rows(book, totals)))


def _rows(book: Logbook, totals: Totals) -> Iterator[dict[str, object]]:
    def when(time: float) -> str | float:
        return book.clock.stamp(time) or time

    def figure(kind: str, node: str, band: Band, unit: str, most: float) -> dict[str, object]:
        keys, values = (
            ("value", "low", "high", "had_data"),
            (*band_of(*band, most), totals[node].covered),
        )
        numbers = dict(zip(keys, _rounded(band[0], *values), strict=True))
        return {"kind": kind, "time": when(book.start), "node": node, "unit": unit, **numbers}

    def minutes(kind: str, start: float, seconds: float) -> dict[str, object]:
        return {"kind": kind, "time": when(start), "value": round(seconds / 60, 2), "unit": "min"}

    yield minutes("duration", book.start, book.end - book.start)
    yield minutes("downtime", book.start, summary.downtime(book))
    yield from (minutes("gap", start, end - start) for start, end in book.gaps())
    for node, own in totals.items():
        for name, *band in zip([*totals.materials, None], *own[:2], strict=True):
            tonnes = float(band[0]) / 1000, float(band[1]) / 1000
            yield figure("mass", node, tonnes, "t", float("inf")) | {"material": name}
    for one in summary.products(book, totals):
        for kind, share in (("purity", one.purity), ("recovery", one.recovery)):
            if share:
                yield figure(kind, one.name, (100 * share[0], 100 * share[1]), "%", 100)
    for time, node, event in book.events():
        text = book.clock.in_text(event.text)
        yield {"kind": event.kind, "time": when(time), "node": node, "text": text}


def _rounded(*values: float | None) -> list[float | None]:
    return [None if value is None else round(float(value), 6) for value in values]

"""The plant's shifts, the outputs of each, and the journal from which they outlast a restart."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ValidationError

from orthokeep.errors import warn
from orthokeep.io.files import replacing, write_text
from orthokeep.plant.layout import Layout
from orthokeep.twin.messages import Record, Status
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.logbook import Logbook, Logged
from orthokeep.twin.run.report import report_page
from orthokeep.twin.run.tables import write_summary, write_tables
from orthokeep.twin.run.totals import Totals

_ROLLING, _SLACK = 8 * 3600, 3600  # seconds that are reported on and kept besides, with no shifts


class Shift(NamedTuple):
    name: str  # with its date
    start: float
    end: float


def shifts_in(book: Logbook) -> Iterator[Shift]:
    """Those in which the twin has run."""
    if book.clock.origin is None:
        return
    first, last = (book.clock.at(time).date() for time in (book.start, book.end))
    days = (first + timedelta(n) for n in range(-1, (last - first).days + 2))
    starts = sorted(
        (book.clock.seconds_at(datetime.combine(day, time)), f"{day} {name}")
        for day in days
        for name, time in book.layout.shifts.items()
    )
    times = {one.time for own in book.statuses.values() for one in own}
    times = {one for one in times if book.start - book.step < one < book.end}
    for (start, name), (end, _) in pairwise(starts):
        if end > book.start and any(start <= one < end for one in times):
            yield Shift(name, start, end)


def write_outputs(book: Logbook, out: Path, *, advisory: bool) -> None:
    """Of a whole run, and of each of its shifts."""
    write_tables(book, totals := Totals(book), out)
    write_text(out / "report.html", report_page(book, totals, advisory=advisory))
    for shift in shifts_in(book):
        _write_shift(book, shift, out, advisory=advisory)


def _write_shift(book: Logbook, shift: Shift, out: Path, *, advisory: bool) -> None:
    totals = Totals(own := book.between(shift.start, shift.end))
    _keep(own, totals, report_page(own, totals, advisory=advisory, shift=shift.name), shift, out)


def _keep(book: Logbook, totals: Totals, page: str, shift: Shift, out: Path) -> None:
    write_summary(book, totals, out / "shifts" / f"{shift.name}.csv")
    write_text(out / "shifts" / f"{shift.name}.html", page)


class _Entry(Record):
    version: Literal[1] = 1
    start: float | None = None  # of what is still to be reported on
    setup: str | None = None  # all of the plant file that its statuses depend on
    changed: float | None = None  # when that last changed
    statuses: list[Status] = []
    events: list[Logged] = []


class Journal:
    """A logbook that is on disk too, a line at a time. It keeps only the shift that is open."""

    def __init__(self, layout: Layout, clock: Clock, out: Path, now: float) -> None:
        self._out, self._path = out, out / "state" / "journal.jsonl"
        self.book = Logbook(layout, {}, clock, now)
        self._changed: float | None = None
        nodes = {name: [node.targets(), bool(node.scale)] for name, node in layout.nodes.items()}
        self._setup = json.dumps([layout.twin.step, [*layout.materials], nodes])
        for entry in self._entries():
            if entry.setup not in (None, self._setup):
                warn(f"{layout.path}: has changed, so the shift goes on in a report of its own")
                self._changed = now
                break
            if entry.start is not None:
                self.book, self._changed = Logbook(layout, {}, clock, entry.start), entry.changed
            self.book.logged += entry.events
            for status in entry.statuses:
                self.book.keep(status)
        self._begin_at(self.book.start)

    def add(self, statuses: dict[str, Status]) -> None:
        self._append(statuses.values(), self.book.add(statuses))

    def note(self, event: Logged) -> None:
        self.book.logged.append(event)
        self._append([], [event])

    def report(self, *, advisory: bool, refresh: int) -> None:
        """Close the shifts that have ended, and write all that is known of the present one."""
        book, shifts = self.book, [*map(self._since_the_change, shifts_in(self.book))]
        if book.end <= book.start:
            return
        for shift in shifts[:-1]:
            _write_shift(book, shift, self._out, advisory=advisory)
        start = shifts[-1].start if shifts else max(book.end - _ROLLING, book.start)
        write_tables(own := book.between(start), totals := Totals(own), self._out)
        name = shifts[-1].name if shifts else ""
        page = report_page(own, totals, advisory=advisory, shift=name, refresh=refresh)
        write_text(self._out / "report.html", page)
        if shifts:
            _keep(own, totals, page, shifts[-1], self._out)
        if start > book.start + _SLACK * (not shifts):
            self._begin_at(start)

    def _since_the_change(self, shift: Shift) -> Shift:
        """With a name that leaves the files of its first part as they are."""
        if self._changed is None or self._changed <= shift.start:
            return shift
        name = f"{shift.name} from {self.book.clock.at(self._changed):%H.%M.%S}"
        return Shift(name, self._changed, shift.end)

    def _entries(self) -> Iterator[_Entry]:
        """Without a line that a power cut has torn."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValidationError):
                    yield _Entry.model_validate_json(line)

    def _begin_at(self, start: float) -> None:
        book = self.book = self.book.between(start)
        with replacing(self._path) as temporary, temporary.open("w", encoding="utf-8") as file:
            head = _Entry(start=start, setup=self._setup, changed=self._changed, events=book.logged)
            file.write(_line(head))
            file.writelines(_line(_Entry(statuses=own)) for own in book.statuses.values())

    def _append(self, statuses: Iterable[Status], events: list[Logged]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(_Entry(statuses=[*statuses], events=events)))


def _line(entry: _Entry) -> str:
    return entry.model_dump_json() + "\n"

"""`twin live`: all nodes in one process, on a plant's own signals and this machine's clock."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from dateutil.tz import tzlocal

from orthokeep.errors import InputError, WriteError, extra, listing, warn
from orthokeep.io.broker import PORTS
from orthokeep.io.files import StrPath, locked
from orthokeep.plant.description import Description
from orthokeep.plant.layout import read_layout
from orthokeep.twin.control.writing import SETTLING
from orthokeep.twin.estimate.history import HISTORY_SECONDS
from orthokeep.twin.messages import Reading, Sample, Status
from orthokeep.twin.run.cameras import Streams
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.logbook import Logged
from orthokeep.twin.run.recordings import doubts_about, read_samples
from orthokeep.twin.run.shifts import Journal
from orthokeep.twin.run.tables import check_outputs
from orthokeep.twin.signals.base import Signals, drained
from orthokeep.twin.signals.outputs import Outputs
from orthokeep.twin.transport.local import Twin

REPORT_SECONDS = 60  # at least, from one report to the next
_REPORT_SHARE = 0.15  # of the time, at most
_LATE = 0.5  # seconds for which a step's last readings are awaited
_WAKING = 0.1  # seconds


def run_live(
    plant: StrPath,
    url: str,
    out: StrPath = "twin",
    *,
    apply: bool = False,
    publish: bool = False,
    quality: StrPath | None = None,
    ca_file: StrPath | None = None,
    security: str | None = None,
    report: Callable[[int, Status], object] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Follow a plant until `stop` is set. `out` has the reports, and what it resumes from.

    Args:
        url: opc.tcp://HOST:PORT, or mqtt:// or mqtts://HOST[:PORT].
        apply: Write the advised set-points to the plant.
        publish: Give the estimates, flags and advice to the plant as tags.
        quality: A file of hand sorts, which is read again whenever it changes.
        ca_file: For mqtts, the certificate of the broker's authority.
        security: For OPC UA, POLICY,MODE,CERTIFICATE,KEY[,SERVER_CERTIFICATE].
        report: Called with the time and each status.
    """
    layout, out, stop = read_layout(plant), Path(out), stop or threading.Event()
    check_outputs(out, plant, quality)
    step, clock = layout.twin.step, Clock(0, layout.twin.zone or tzlocal())
    sorts, untold = _HandSorts(quality, layout, clock), list[Logged]()

    def note_events() -> None:
        for one in drained(outputs.events):
            untold.append(Logged(*one))
            journal.note(untold[-1])

    def waited(until: float) -> bool:
        while not stop.wait(min(max(until - time.time(), 0), _WAKING)):
            note_events()
            if time.time() >= until:
                return True
        return False

    def write_reports() -> float:
        """Returns when the next are due."""
        start = time.monotonic()
        twin.save()
        try:
            journal.report(advisory=not apply, refresh=REPORT_SECONDS)
        except WriteError as error:  # as on Windows, while a spreadsheet has the file open
            warn(f"{error}; trying again with the next report")
        return start + max(REPORT_SECONDS, (time.monotonic() - start) / _REPORT_SHARE)

    with ExitStack() as undo:
        undo.enter_context(locked(out / "state"))
        twin = undo.enter_context(closing(Twin(layout, advisory=True, state=out / "state")))
        streams = undo.enter_context(closing(Streams(layout)))
        signals = undo.enter_context(closing(_connected(layout, url, ca_file, security)))
        period, due = max(int(time.time() // step), twin.period) + 1, 0.0
        journal, check = Journal(layout, clock, out, (period - 1) * step), _Check(signals)
        undo.callback(write_reports)
        outputs = Outputs(signals, out / "state", apply=apply, publish=publish)
        undo.callback(note_events)
        undo.callback(outputs.close)
        while waited(period * step + _LATE):
            if time.time() - period * step > HISTORY_SECONDS / 4:  # as after a sleep
                period = int(time.time() // step)
            check.note(readings := drained(signals.readings))
            statuses = twin.step(period, [*readings, *streams.collect(), *sorts.new()])
            journal.add(statuses)
            outputs.give(statuses, period * step)
            for _, node, event in untold:
                statuses.get(node, statuses[min(statuses)]).events.append(event)
            untold.clear()
            for status in statuses.values() if report else ():
                report(period * step, status)  # type: ignore[misc]
            if time.monotonic() >= due and journal.book.end > journal.book.start:
                due = write_reports()
            period += 1


def _connected(
    plant: Description, url: str, ca_file: StrPath | None, security: str | None
) -> Signals:
    scheme = urlsplit(url).scheme
    if scheme in PORTS and not security:
        from orthokeep.twin.signals.mqtt import MqttSignals

        return MqttSignals(plant, url, ca_file)
    if scheme == "opc.tcp" and not ca_file:
        with extra("opcua"):
            from orthokeep.twin.signals.opcua import OpcuaSignals
        return OpcuaSignals(plant, url, security)
    raise InputError(
        "the URL must be opc.tcp://HOST:PORT, which may have --security, or mqtt:// or "
        "mqtts://HOST[:PORT], which may have --ca-file"
    )


class _Check:
    """Warns of what is wrong with the signals."""

    def __init__(self, signals: Signals) -> None:
        self._signals, self._periods = signals, 0
        self._first = defaultdict[str, dict[float, float]](dict)  # the first values of each signal

    def note(self, readings: Iterable[Reading]) -> None:
        self._periods += 1
        for one in readings if self._periods <= SETTLING else ():
            values = one.set_points | ({} if one.scale is None else {"scale": one.scale})
            for key, value in values.items():
                self._first[f"{one.node}.{key}"][one.time] = value
        if self._periods == SETTLING:
            for doubt in doubts_about(self._signals.plant, self._first):
                warn(f"the plant's signals: {doubt}")
        bad, self._signals.bad = self._signals.bad, {}
        for kind in {*bad.values()}:
            warn(f"skipping {kind} values of {listing(n for n in sorted(bad) if bad[n] == kind)}")


class _HandSorts:
    def __init__(self, path: StrPath | None, plant: Description, clock: Clock) -> None:
        self._path, self._plant, self._clock = Path(path) if path else None, plant, clock
        self._changed, self._given = 0, set[str]()

    def new(self) -> list[Sample]:
        """A file that is missing or half saved is tried again when it changes."""
        with suppress(FileNotFoundError):
            if self._path and (changed := self._path.stat().st_mtime_ns) != self._changed:
                self._changed = changed
                try:
                    samples = read_samples(self._path, self._plant, self._clock)
                except InputError as error:
                    warn(str(error))
                    return []
                known, self._given = self._given, {one.model_dump_json() for one in samples}
                return [one for one in samples if one.model_dump_json() not in known]
        return []

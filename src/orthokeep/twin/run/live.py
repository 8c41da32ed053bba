"""`twin live`: all nodes in one process, on a plant's own signals and this machine's clock."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path
from threading import Event
from urllib.parse import urlsplit

from orthokeep.errors import InputError, extra, listing, warn
from orthokeep.io.broker import PORTS
from orthokeep.io.files import StrPath, locked
from orthokeep.plant.description import Description
from orthokeep.plant.layout import read_layout
from orthokeep.twin.control.set_points import longest_move
from orthokeep.twin.estimate.history import HISTORY_SECONDS
from orthokeep.twin.messages import Reading, Sample, Status
from orthokeep.twin.run.cameras import Streams
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.run.logbook import Logbook, check_outputs
from orthokeep.twin.run.recordings import doubts_about, read_samples
from orthokeep.twin.run.report import write_report
from orthokeep.twin.signals.base import Signals
from orthokeep.twin.transport.local import Twin

SHIFT_SECONDS = 8 * 3600  # that the report covers
REPORT_SECONDS = 60  # at least, from one report to the next
_REPORT_SHARE = 0.15  # of the time, at most
_LATE = 0.5  # seconds for which a step's last readings are awaited
_SETTLING = 10  # periods before the first write, and over which the signals are checked
_SMALLEST_MOVE = 0.002  # of a set-point's range


def run_live(
    plant: StrPath,
    url: str,
    out: StrPath = "twin",
    *,
    apply: bool = False,
    quality: StrPath | None = None,
    ca_file: StrPath | None = None,
    security: str | None = None,
    report: Callable[[int, Status], object] | None = None,
    stop: Event | None = None,
) -> None:
    """Follow a plant until `stop` is set. `out` has the current report, and what it resumes from.

    Args:
        url: opc.tcp://HOST:PORT, or mqtt:// or mqtts://HOST[:PORT].
        apply: Write the advised set-points to the plant.
        quality: A file of hand sorts, which is read again whenever it changes.
        ca_file: For mqtts, the certificate of the broker's authority.
        security: For OPC UA, POLICY,MODE,CERTIFICATE,KEY[,SERVER_CERTIFICATE].
        report: Called with the time and each status.
    """
    layout, out, stop = read_layout(plant), Path(out), stop or Event()
    check_outputs(out, plant, quality)
    step, clock = layout.twin.step, Clock(0, layout.twin.zone or datetime.now().astimezone().tzinfo)
    book, sorts = Logbook(layout, {}, clock), _HandSorts(quality, layout, clock)
    with ExitStack() as undo:
        undo.enter_context(locked(out / "state"))
        twin = undo.enter_context(closing(Twin(layout, advisory=True, state=out / "state")))
        streams = undo.enter_context(closing(Streams(layout)))
        signals = undo.enter_context(closing(_connected(layout, url, ca_file, security)))
        watch = _Watch(layout, signals)

        def publish() -> float:
            """Returns when the next is due."""
            start = time.monotonic()
            if book.periods:
                twin.save()
                book.keep_last(SHIFT_SECONDS)
                book.write_tables(out)
                write_report(book, out / "report.html", advisory=not apply, refresh=REPORT_SECONDS)
            return start + max(REPORT_SECONDS, (time.monotonic() - start) / _REPORT_SHARE)

        undo.callback(publish)
        period, due = max(int(time.time() // step), twin.period) + 1, 0.0
        while not stop.wait(max(period * step + _LATE - time.time(), 0)):
            if time.time() - period * step > HISTORY_SECONDS / 4:  # as after a sleep
                period = int(time.time() // step)
            readings = signals.collect()
            statuses = twin.step(period, [*readings, *streams.collect(), *sorts.new()])
            book.add(statuses)
            watch.note(readings)
            if apply:
                watch.apply(statuses)
            for status in statuses.values() if report else ():
                report(period * step, status)  # type: ignore[misc]
            due, period = publish() if time.monotonic() >= due else due, period + 1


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


class _Watch:
    """Says what is wrong with the signals, and writes set-points only while that is safe."""

    def __init__(self, plant: Description, signals: Signals) -> None:
        self._plant, self._signals, self._periods = plant, signals, 0
        self._first = defaultdict[str, dict[float, float]](dict)  # the first values of each signal
        self._reported: set[str] = set()
        self._weighed = 0.0  # the time of the last reading of any scale
        every = max((one.scale.every for one in plant.nodes.values() if one.scale), default=1)
        self._patience = 3 * max(every, plant.twin.step)

    def note(self, readings: Iterable[Reading]) -> None:
        self._periods += 1
        for one in readings:
            values = one.set_points | ({} if one.scale is None else {"scale": one.scale})
            self._reported |= {f"{one.node}.{key}" for key in one.set_points}
            self._weighed = self._weighed if one.scale is None else time.time()
            for key, value in values.items() if self._periods <= _SETTLING else ():
                self._first[f"{one.node}.{key}"][one.time] = value
        for doubt in doubts_about(self._plant, self._first) if self._periods == _SETTLING else ():
            warn(f"the plant's signals: {doubt}")
        if bad := self._signals.bad:
            warn(f"skipping bad values of {listing(sorted(bad))}")
            bad.clear()

    def apply(self, statuses: Mapping[str, Status]) -> None:
        """Each moves from where the plant says that it is, no faster than its rate."""
        if self._periods < _SETTLING:
            return
        if time.time() - self._weighed > self._patience:
            return warn("no scale has given a reading lately, so no set-point is written")
        for name, status in statuses.items():
            for key, point in self._plant.nodes[name].points().items():
                now, most = status.as_run[key], longest_move(point, self._plant.twin.step)
                move = min(max(status.set_points[key] - now, -most), most)
                if (signal := f"{name}.{key}") not in self._reported:
                    warn(f"{signal} has never been read, so it is not written")
                elif (
                    not status.held
                    and abs(move) >= min(most, _SMALLEST_MOVE * (point.max - point.min)) > 0
                ):
                    self._signals.write(signal, now + move)
        return None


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

"""All that goes to a live plant: set-points, a heartbeat, and results for its own screens."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from orthokeep.errors import InputError, listing
from orthokeep.plant.description import KG_PER_SECOND
from orthokeep.twin.control.writing import Writers
from orthokeep.twin.messages import Event, Status
from orthokeep.twin.signals.base import HEARTBEAT, PERMIT, Signals, drained

_WAKING, _FRESH = 0.1, 0.25  # seconds
_STALL = 1.0  # seconds away, after which as long again passes: what comes first may be a backlog
_BEATS = 2**15  # which an Int16 holds


class Outputs:
    def __init__(
        self,
        signals: Signals,
        state: Path,
        report: Callable[[str, Event], None],
        *,
        apply: bool,
        publish: bool,
    ) -> None:
        plant = signals.plant
        if publish and not signals.results:
            raise InputError(f"{plant.path}: needs [publish], with a node id for each result")
        if apply and not plant.points().keys() & signals.tags.keys():
            untagged = listing(plant.points()) or "a set-point"
            raise InputError(
                f"{plant.path}: there is nothing to apply without a tag for {untagged}"
            )
        self._signals, self._report, self._applies, self._publishes = (
            signals,
            report,
            apply,
            publish,
        )
        self._writers = Writers(plant, plant.nodes if apply else [], state, report)
        self._was_up, self._refusals, self._beats = True, set[str](), 0
        self._awake = self._believed = time.monotonic()
        self._heartbeat: tuple[float | None, float] = None, -math.inf  # and when it changed

    def give(self, statuses: Mapping[str, Status]) -> None:
        signals = self._signals
        if self._applies:
            self._writers.advise(statuses)
            if tag := signals.plant.twin.heartbeat:
                self._beats = (self._beats + 1) % _BEATS
                signals.put(tag, self._beats)
        for name, value in self._results(statuses) if self._publishes else ():
            if name in signals.results and value is not None:
                signals.put(signals.results[name], value)

    def serve(self, until: float, stop: threading.Event) -> bool:
        """Answer the read-backs up to that time of day. Returns False once `stop` is set."""
        while not stop.is_set():
            self._signals.news.clear()
            self._read()
            self._tell_of_the_link()
            if (left := until - time.time()) <= 0:  # So a twin that is behind writes nothing.
                return True
            self._write()
            self._signals.news.wait(min(left, _WAKING))
        return False

    def _read(self) -> None:
        for name, when, value in drained(self._signals.controls):
            if name in self._writers:
                self._writers[name].whole = self._signals.is_whole(name)
                self._writers[name].read(when, value)
            elif writer := self._writers.get(name.removeprefix(PERMIT)):
                writer.permit(when, None if value is None else bool(value))
            elif name == HEARTBEAT and value not in (None, last := self._heartbeat[0]):
                self._heartbeat = value, -math.inf if last is None else when

    def _write(self) -> None:
        now, signals, obstacle = time.monotonic(), self._signals, None
        self._believed = now + _STALL if now - self._awake > _STALL else self._believed
        self._awake = now
        if not signals.is_up:
            obstacle = "the link to the plant is down"
        elif HEARTBEAT in signals.tags and now - self._heartbeat[1] > self._writers.patience:
            obstacle = f"{HEARTBEAT} stands still"
        fresh = max(now - _FRESH, self._believed)
        for name, value in self._writers.moves(now, fresh, obstacle).items():
            signals.set(name, value)

    def _tell_of_the_link(self) -> None:
        if (up := self._signals.is_up) != self._was_up:
            text = f"the link to the plant is {'back' if up else 'lost'}"
            self._report("", Event(kind="outage", text=text))
            self._was_up, self._refusals = up, set()
        for text in {*drained(self._signals.refusals)} - self._refusals:
            self._refusals.add(text)
            self._report("", Event(kind="refused", text=text))

    def _results(self, statuses: Mapping[str, Status]) -> Iterator[tuple[str, float | None]]:
        """Estimates only while some sensor reads."""
        unit = KG_PER_SECOND[self._signals.plant.twin.unit]
        measured = any(one.residuals or one.reading for one in statuses.values())
        for name, status in statuses.items():
            yield f"{name}.flagged", int(bool(status.flagged or name in status.suspects))
            for key, advice in status.set_points.items():
                writer = self._writers.get(f"{name}.{key}")
                yield f"{name}.advice.{key}", advice
                yield f"{name}.override.{key}", int(bool(writer and writer.state.overridden))
            if measured:
                yield f"{name}.flow", status.total[0] / unit
                yield from ((f"{name}.flows.{n}", own[0] / unit) for n, own in status.flows.items())
                for now in status.outlooks[:1]:
                    yield f"{name}.purity", now.purity and 100 * now.purity
                    yield f"{name}.recovery", now.recovery and 100 * now.recovery

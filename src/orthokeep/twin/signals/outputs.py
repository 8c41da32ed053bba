"""All that goes to a live plant: set-points, a heartbeat, and results for its own screens."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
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
    """It answers the read-backs on a thread of its own, so also while the twin computes.

    Attributes:
        events: Each with its time and its node.
    """

    def __init__(self, signals: Signals, state: Path, *, apply: bool, publish: bool) -> None:
        plant = signals.plant
        if publish and not signals.results:
            raise InputError(f"{plant.path}: needs [publish], with a node id for each result")
        if apply and not plant.points().keys() & signals.tags.keys():
            untagged = listing(plant.points()) or "a set-point"
            raise InputError(
                f"{plant.path}: there is nothing to apply without a tag for {untagged}"
            )
        self._signals, self._applies, self._publishes = signals, apply, publish
        self.events = deque[tuple[float, str, Event]]()
        self._writers = Writers(plant, plant.nodes if apply else [], state, self._report)
        self._was_up, self._refusals, self._beats = True, set[str](), 0
        self._awake = self._believed = time.monotonic()
        self._heartbeat: tuple[float | None, float] = None, -math.inf  # and when it changed
        self._advised = -math.inf  # the time of day that the advice is about
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._serving = ThreadPoolExecutor(1).submit(self._serve)

    def give(self, statuses: Mapping[str, Status], about: float) -> None:
        signals = self._signals
        if self._serving.done():
            self._serving.result()
        if self._applies:
            with self._lock:
                self._writers.advise(statuses)
                self._advised = about
        if (tag := signals.plant.twin.heartbeat) and (self._applies or self._publishes):
            self._beats = (self._beats + 1) % _BEATS
            signals.put(tag, self._beats)
        for name, value in self._results(statuses) if self._publishes else ():
            if name in signals.results and value is not None:
                signals.put(signals.results[name], value)

    def close(self) -> None:
        self._closed.set()
        self._serving.result()

    def _serve(self) -> None:
        while not self._closed.is_set():
            self._signals.news.clear()
            with self._lock:
                self._read()
                self._tell_of_the_link()
                self._write()
            self._signals.news.wait(_WAKING)

    def _report(self, node: str, event: Event) -> None:
        self.events.append((round(time.time(), 1), node, event))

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
        elif time.time() - self._advised > self._writers.patience:
            obstacle = "the twin has fallen behind"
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
        measured = any(one.reading or one.filmed for one in statuses.values())
        for name, status in statuses.items():
            yield f"{name}.valid", int(measured and not status.dead_scales)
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

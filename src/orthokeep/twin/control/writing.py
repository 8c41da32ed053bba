"""When a set-point may be written to a plant, and how far. Every transport asks here.

A write answers a read-back at once, and the next one waits until the plant shows it. So any other
value is someone else's doing. That is an override, which lasts until it is handed back.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import Literal

from orthokeep.errors import InputError, listing, validating
from orthokeep.io.files import StrPath, read_text, write_text
from orthokeep.plant.description import Description, SetPoint
from orthokeep.twin.control.set_points import is_within, longest_move
from orthokeep.twin.messages import Event, Record, Report, Status

SETTLING = 10  # periods before the first write

_LEAST_PATIENCE = 10.0  # seconds
_DOUBT = 1.0  # seconds after a silence, in which read-backs may be old ones that were held up
_LATE, _WAITS = 1.5, 9  # times the usual wait for a read-back, and the waits that tell it
_STATE, _HANDED_BACK = ".writer.json", ".handed-back"


class WriterState(Record):
    version: Literal[1] = 1
    at: float | None = None  # where the plant was last known to have it
    sent: float | None = None  # written, and not yet read back
    overridden: bool = False
    permitted: bool | None = None  # as its permit last was


class Writer:
    """Of one set-point, whose state is on disk before anything follows from it.

    Times are seconds on any clock. A signal is silent after `patience`.
    """

    def __init__(
        self, name: str, point: SetPoint, step: float, patience: float, folder: Path, report: Report
    ) -> None:
        self._name, self._point, self._step, self._patience = name, point, step, patience
        self._path, self._report = folder / f"{name.partition('.')[2]}{_STATE}", report
        self.state = _load(self._path) if self._path.exists() else WriterState()
        self.whole = False  # whether the plant takes only whole numbers
        self._reason: str | None = None  # for which it does not write, as it was last said
        self._forget_the_times()

    def _forget_the_times(self) -> None:
        self._value: float | None = None  # the last read-back, if that was good
        self._read = -math.inf  # when it came
        self._permit: tuple[float, bool | None] = -math.inf, None  # the last, with its time
        self._still = self._trusted = math.inf  # since when it has not moved, and is believed
        self._waits = deque[float](maxlen=_WAITS)

    def read(self, time: float, value: float | None) -> None:
        """A read-back, or None for one that is bad."""
        if time < self._read or (time, value) == (self._read, self._value):
            return
        if (wait := time - self._read) > self._patience or self._value is None:
            self._still, self._trusted = time, time + _DOUBT
        elif time >= self._trusted:
            if wait > _LATE * median_low(self._waits or [0]):
                self._trusted = time + _DOUBT
            self._waits.append(wait)
        self._value, self._read = value, time
        at, sent, near = self.state.at, self.state.sent, self._resolution / 2
        if value is None or (at is not None and sent is None and abs(value - at) <= near):
            return
        if at is None or (sent is not None and abs(value - sent) <= near):
            self._keep(at=value if sent is None else sent, sent=None)
        elif sent is None or not min(at, sent) - near <= value <= max(at, sent) + near:
            self._give_way(value, f"someone moved it from {at:.6g} to {value:.6g}")
        elif time - self._still > self._patience:
            self._give_way(value, f"it reads {value:.6g}, though {sent:.6g} was written")
        else:
            return
        self._still = time

    def permit(self, time: float, value: bool | None) -> None:
        """One that goes from false to true hands the set-point back."""
        if time < self._permit[0]:
            return
        self._permit = time, value
        if value and self.state.permitted is False:
            self._take_back("its permit")
        if value not in (None, self.state.permitted):
            self._keep(permitted=value)

    def move(self, now: float, fresh: float, advice: float, obstacle: str | None) -> float | None:
        """What to write at once, if anything. That needs a read-back from `fresh` on."""
        if self._marker.exists() and self._value is not None:
            self._take_back("a command")
        reason = self._own_obstacle(now) or obstacle
        if reason and reason != self._reason:
            self._report(Event(kind="held", text=f"{self._name} is not written: {reason}"))
        self._reason, start = reason, self._value
        if reason or start is None or self.state.sent is not None:
            return None
        if self._read < max(fresh, self._trusted) or (value := self._toward(advice, now)) is None:
            return None
        self._keep(sent=value)
        self._still = now
        change = f"from {start:.6g} to {value:.6g}, toward the advice of {advice:.4g}"
        self._report(Event(kind="write", text=f"{self._name} is set {change}"))
        return value

    def _own_obstacle(self, now: float) -> str | None:
        if self.state.overridden:
            return "it has been overridden, and waits to be handed back"
        if now - self._read > self._patience:
            return "the plant does not report its value"
        if self._value is None:
            return "its read-back is bad"
        if not is_within(self._point, self._value):
            return f"it is outside its range of {self._point.min:g} to {self._point.max:g}"
        time, permitted = self._permit
        if self._point.permit is not None and not (permitted and now - time <= self._patience):
            return "its permit is false, bad or silent"
        return None

    def _toward(self, advice: float, now: float) -> float | None:
        """A rate that is too slow for one notch in a step is saved up for it."""
        assert self._value is not None
        start, notch, point = self._value, self._resolution, self._point
        most = max(longest_move(point, self._step), notch)
        reach, wanted = min(longest_move(point, now - self._still), most), abs(advice - start)
        low = math.ceil(max(start - reach, point.min) / notch - 1e-4)
        high = math.floor(min(start + reach, point.max) / notch + 1e-4)
        if not (wanted > 0.75 * notch and reach >= min(wanted, most / 2) and low <= high):
            return None
        value = float(f"{min(max(round(advice / notch), low), high) * notch:.12g}")
        return value if math.copysign(1, advice - start) * (value - start) > notch / 100 else None

    @property
    def _resolution(self) -> float:
        """By default, round numbers, which come back as they were written."""
        if self._point.resolution or self.whole:
            return self._point.resolution or 1
        finest = min(
            (self._point.max - self._point.min) / 100, longest_move(self._point, self._step)
        )
        return 10.0 ** math.floor(math.log10(finest or 1) + 1e-9)

    @property
    def _marker(self) -> Path:
        return self._path.with_suffix(_HANDED_BACK)

    def _give_way(self, value: float, cause: str) -> None:
        self._marker.unlink(missing_ok=True)
        if not self.state.overridden:
            self._report(Event(kind="override", text=f"{self._name} is left alone: {cause}"))
        self._keep(at=value, sent=None, overridden=True)

    def _take_back(self, by: str) -> None:
        if self.state.overridden:
            self._keep(overridden=False)
            self._report(Event(kind="override", text=f"{self._name} is handed back by {by}"))
        self._marker.unlink(missing_ok=True)

    def _keep(self, **changes: object) -> None:
        state = self.state.model_copy(update=changes)
        write_text(self._path, state.model_dump_json())
        self.state = state

    def begin_run(self) -> None:
        """With a plant that starts afresh. An override stays."""
        self._forget_the_times()
        self._keep(at=None, sent=None)


class Writers(dict[str, Writer]):
    """Of some nodes, by their signals' names. Each writes at most once in a period."""

    def __init__(
        self,
        plant: Description,
        nodes: Iterable[str],
        state: Path,
        report: Callable[[str, Event], None],
    ) -> None:
        step, every = plant.twin.step, (n.scale.every for n in plant.nodes.values() if n.scale)
        self.patience = max(3 * max([step, *every]), _LEAST_PATIENCE)
        self._advice, self._periods = dict[str, tuple[float, str | None]](), 0
        for node in nodes:
            for key, point in plant.nodes[node].points().items():
                name, say = f"{node}.{key}", partial(report, node)
                self[name] = Writer(name, point, step, self.patience, state / node, say)

    def advise(self, statuses: Mapping[str, Status]) -> None:
        self._periods += 1
        self._advice = {
            f"{node}.{key}": (advice, self._obstacle(status))
            for node, status in statuses.items()
            for key, advice in status.set_points.items()
        }

    def moves(self, now: float, fresh: float, obstacle: str | None) -> dict[str, float]:
        """As `Writer.move`."""
        moves = {}
        for name, (advice, own) in [*self._advice.items()]:
            if (value := self[name].move(now, fresh, advice, obstacle or own)) is not None:
                moves[name] = value
                del self._advice[name]
        return moves

    def _obstacle(self, status: Status) -> str | None:
        if self._periods < SETTLING:
            return f"the twin settles for its first {SETTLING} periods"
        if status.dead_scales:
            return f"the readings at {listing(status.dead_scales)} are missing or frozen"
        return status.held and f"its advice is held, as {status.held}"


def hand_back(folder: StrPath, set_point: str) -> None:
    """Let the twin write a set-point, NODE.KEY, again after an override.

    Args:
        folder: The `out` of `run_live`, or the `state` of `serve`. The twin may be running.
    """
    files = (one for place in ("*", "state/*") for one in Path(folder).glob(f"{place}/*{_STATE}"))
    paths = {f"{one.parent.name}.{one.name.removesuffix(_STATE)}": one for one in files}
    if set_point not in paths:
        others = f"; it has {listing(sorted(paths))}" if paths else ""
        raise InputError(f"{folder}: no twin there has written {set_point}{others}")
    if not _load(paths[set_point]).overridden:
        raise InputError(f"{folder}: {set_point} is not overridden")
    write_text(paths[set_point].with_suffix(_HANDED_BACK), "")


def _load(path: Path) -> WriterState:
    with validating(f"{path}: damaged; remove it, which hands the set-point back"):
        return WriterState.model_validate_json(read_text(path))

"""What every link to a plant's live signals does with a value."""

import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Mapping
from threading import Event
from typing import NamedTuple, TypeVar

from orthokeep.plant.description import KG_PER_SECOND, KILOGRAMS, Description
from orthokeep.twin.messages import LARGEST_AMOUNT, Reading
from orthokeep.twin.signals.counters import Totaliser

T = TypeVar("T")

PERMIT, HEARTBEAT = "permit of ", "the plant's heartbeat"  # as the names of signals
_MOST_WAITING, _MOST_AT_ONCE = 100_000, 100


class Control(NamedTuple):
    """A value of a set-point, a permit or the heartbeat. None is a bad one."""

    name: str
    time: float  # of `time.monotonic`
    value: float | None


class Signals(ABC):
    """Values come in on another thread, and are stamped with this machine's clock.

    Attributes:
        results: The tag of each result that can be published.
        bad: The signals whose values were not used, with what was wrong.
        refusals: Of writes, in words.
        news: Is set when a control has come.
    """

    def __init__(
        self, plant: Description, tags: Mapping[str, str], results: Mapping[str, str]
    ) -> None:
        self.plant, self.signals, self.results = plant, plant.signals(), results
        controls = {PERMIT + name: one.permit for name, one in plant.points().items()}
        controls[HEARTBEAT] = plant.twin.plant_heartbeat
        self.tags = {**tags, **{name: tag for name, tag in controls.items() if tag is not None}}
        self.names = defaultdict[str, list[str]](list)
        for name, tag in self.tags.items():
            self.names[tag].append(name)
        self.bad, self.refusals, self.news = dict[str, str](), deque[str](maxlen=99), Event()
        self.readings = deque[Reading](maxlen=_MOST_WAITING)
        self.controls = deque[Control](maxlen=_MOST_WAITING)
        self._counters = {name: Totaliser(self.seconds_of(name)) for name in self.signals}

    @property
    @abstractmethod
    def is_up(self) -> bool: ...

    @abstractmethod
    def put(self, tag: str, value: float) -> None:
        """Write it now or never, and do not wait."""

    @abstractmethod
    def close(self) -> None: ...

    def set(self, set_point: str, value: float) -> None:
        self.put(self.tags[set_point], value)

    def is_whole(self, set_point: str) -> bool:
        """Whether it is known to take only whole numbers."""
        return False

    def is_flow(self, name: str) -> bool:
        return name in self.signals and self.signals[name].field != "set_points"

    def seconds_of(self, name: str) -> int:
        """That one of its values stands for."""
        scale = self.plant.scale_of(name)
        return scale.every if scale else 1

    def take(self, name: str, value: object, *, fresh: bool = True) -> None:
        """Anything but a finite number is bad. One that is not `fresh` is no ground for a write."""
        number = float(value) if isinstance(value, int | float) and abs(value) < 1e30 else math.nan
        if (scale := self.plant.scale_of(name)) and scale.counter and math.isfinite(number):
            return self._count(name, number * KILOGRAMS[scale.counter])
        number *= KG_PER_SECOND[self.plant.twin.unit] if self.is_flow(name) else 1
        if not abs(number) <= (LARGEST_AMOUNT if name in self.signals else math.inf):
            return self.skip(name, "bad")
        if name in self.signals:
            self._add(name, time.time() - self.seconds_of(name), number)
        return self._control(name, number) if fresh else None

    def skip(self, name: str, kind: str) -> None:
        self.bad[name] = kind
        self._control(name, None)

    def _control(self, name: str, value: float | None) -> None:
        if not self.is_flow(name):
            self.controls.append(Control(name, time.monotonic(), value))
            self.news.set()

    def _count(self, name: str, kilograms: float) -> None:
        span, every = self._counters[name].add(time.time(), kilograms), self.seconds_of(name)
        if span and abs(span.flow) <= LARGEST_AMOUNT:
            for number in range(min(round((span.end - span.start) / every), _MOST_AT_ONCE), 0, -1):
                self._add(name, span.end - number * every, span.flow)

    def _add(self, name: str, when: float, number: float) -> None:
        node, field, key = self.signals[name]
        content = {"node": node, "time": when, field: {key: number} if key else number}
        self.readings.append(Reading.model_validate(content))


def drained(waiting: deque[T]) -> list[T]:
    return [waiting.popleft() for _ in range(len(waiting))]

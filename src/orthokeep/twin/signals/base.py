"""What every source of live signals does with a value."""

import math
import time
from abc import ABC, abstractmethod
from collections import Counter, deque

from orthokeep.plant.description import KG_PER_SECOND, Description
from orthokeep.twin.messages import LARGEST_AMOUNT, Reading

_MOST_WAITING = 100_000


class Signals(ABC):
    """Values come in on another thread, and are stamped with this machine's clock."""

    def __init__(self, plant: Description) -> None:
        self.plant, self.signals = plant, plant.signals()
        self.bad = Counter[str]()  # values that were not used, by signal
        self._readings = deque[Reading](maxlen=_MOST_WAITING)

    @abstractmethod
    def write(self, signal: str, value: float) -> None:
        """A set-point."""

    @abstractmethod
    def close(self) -> None: ...

    def collect(self) -> list[Reading]:
        return [self._readings.popleft() for _ in range(len(self._readings))]

    def seconds_of(self, signal: str) -> int:
        """That one of its values stands for."""
        node, field, _ = self.signals[signal]
        scale = self.plant.nodes[node].scale
        return scale.every if scale and field == "scale" else 1

    def take(self, signal: str, value: object) -> None:
        """Anything but a finite number counts as bad."""
        node, field, key = self.signals[signal]
        number = float(value) if isinstance(value, int | float) and abs(value) < 1e30 else math.nan
        number *= 1 if field == "set_points" else KG_PER_SECOND[self.plant.twin.unit]
        if not abs(number) <= LARGEST_AMOUNT:
            self.bad[signal] += 1
            return
        content = {"node": node, "time": time.time() - self.seconds_of(signal)}
        self._readings.append(
            Reading.model_validate(content | {field: {key: number} if key else number})
        )

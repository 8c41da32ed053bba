"""The moving window of time steps over which a node estimates, as it lies in one period."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from orthokeep.twin.materials import Properties, lumpiness
from orthokeep.twin.topology import Window


class Horizon(NamedTuple):
    window: Window
    period: int
    age: int  # the periods that the node has run, with this one
    materials: Sequence[Properties]
    flows: Tensor  # (steps, materials), as expected before this period's readings
    peak: Tensor  # (materials,): about the most that has flowed lately, and may come again

    @property
    def first(self) -> int:
        """The number of the window's first step."""
        return self.period - self.window.steps

    @property
    def final(self) -> int:
        """The number of the step whose estimate becomes final, and is reported."""
        return self.first + self.window.lag

    @property
    def now(self) -> int:
        """The time, in seconds, at which the period ends."""
        return self.period * self.window.seconds

    @property
    def warmed_up(self) -> bool:
        """The first estimates rest on guesses, and are no ground for a flag."""
        return self.age > 2 * self.window.steps

    @property
    def names(self) -> list[str]:
        return [one.name for one in self.materials]

    def lumps(self) -> Tensor:
        return lumpiness(self.flows, self.materials, self.window.seconds)

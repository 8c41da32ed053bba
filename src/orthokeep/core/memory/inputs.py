"""The covariance of a layer's inputs, which is what the method `input` keeps.

This much of that method runs on numpy's arrays too, so that a device without torch can open
the side files that have layers.
"""

from dataclasses import dataclass

from typing_extensions import Self

from orthokeep.arrays import Array
from orthokeep.core.layer import Shape
from orthokeep.core.memory.base import LayerMemory
from orthokeep.core.memory.rounding import Pass
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.spectrum import Spectrum


@dataclass(frozen=True)
class InputCovariance(LayerMemory):
    values: Array
    basis: Array
    rest: Array

    @property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.values, self.basis, self.rest)

    @property
    def empty(self) -> bool:
        return not self.spectrum.trace

    def normalised(self, shape: Shape) -> Self:
        return type(self)(*self.spectrum.normalised())

    def plus(self, other: Self, shape: Shape) -> Self:
        return type(self)(*self.spectrum.plus(other.spectrum))

    def minus(self, part: Self, times: int) -> Self:
        return type(self)(*self.spectrum.minus(part.spectrum, times))

    def project(self, gradient: Array, settings: Settings) -> Array:
        for shrink in self._passes(settings):
            gradient = shrink(gradient)
        return gradient

    def _passes(self, settings: Settings) -> list[Pass]:
        alpha = settings.shift
        along, elsewhere = (alpha / (part[:, None] + alpha) for part in (self.values, self.rest))
        return Pass(self.basis, along, elsewhere).split()

    def grown(self, old: Shape, new: Shape) -> Self:
        return type(self)(*self.spectrum.padded(new.groups, new.columns))

    def halved(self) -> Self:
        return type(self)(*self.spectrum.halved())

    def truncated(self, floor: float, shape: Shape) -> tuple[Self, float]:
        spectrum, kept = self.spectrum.truncated(floor)
        return type(self)(*spectrum), kept

"""`input`: keep C = Σ‖δ‖²xxᵀ over the layer's inputs x, and project G to G·α(C + αI)⁻¹.

This is the OWM of Zeng et al. (2019), with each position weighted by its squared output gradient.
It acts on every row alike, so a new row stays quiet on the old inputs.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from orthokeep.layer import Factors, Shape
from orthokeep.memory.base import LayerMemory, task_scale
from orthokeep.memory.covariance import Covariance, Spectrum
from orthokeep.memory.settings import Settings


@dataclass(frozen=True)
class Input(LayerMemory):
    by_sample: ClassVar[bool] = False

    values: Tensor
    basis: Tensor
    rest: Tensor

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder(settings)

    @property
    def spectrum(self) -> Spectrum:
        return Spectrum(self.values, self.basis, self.rest)

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        alpha = settings.shift
        along, elsewhere = (alpha / (part[:, None] + alpha) for part in (self.values, self.rest))
        components = gradient @ self.basis.mT
        return (gradient * elsewhere).baddbmm_(components * (along - elsewhere), self.basis)

    def grown(self, old: Shape, new: Shape) -> "Input":
        return self

    def truncated(self, floor: float, shape: Shape) -> tuple["Input", float]:
        spectrum, kept = self.spectrum.truncated(floor)
        return Input(*spectrum), kept


class _Builder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.inputs = Covariance()

    def add(self, factors: Factors) -> None:
        self.inputs.add(factors.inputs * factors.deltas.norm(dim=3, keepdim=True))

    def finish(self, previous: LayerMemory | None) -> Input:
        total = self.inputs.sum * task_scale(self.inputs.trace, self.inputs.size, self.settings)
        if isinstance(previous, Input):
            total += previous.spectrum.dense()
        return Input(*Spectrum.of(total))


METHOD = Input

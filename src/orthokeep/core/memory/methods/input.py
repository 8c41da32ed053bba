"""`input`: keep C = Σ‖δ‖²xxᵀ over the layer's inputs x, and project G to G·α(C + αI)⁻¹.

This is the OWM of Zeng et al. (2019), with each position weighted by its squared output gradient.
It acts on every row alike, so a new row stays quiet on the old inputs.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from orthokeep.core.factors import Factors
from orthokeep.core.layer import Shape
from orthokeep.core.memory.base import Load, Ram
from orthokeep.core.memory.covariance import Covariance
from orthokeep.core.memory.inputs import InputCovariance
from orthokeep.core.memory.projectors import AlongBasis, FromTheRight, RowWise
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.spectrum import Spectrum

_NEARLY_ALL = 0.9999  # of the trace
_FEW_COLUMNS = 2  # as in a normalisation layer, whose P takes no more room than its memory


@dataclass(frozen=True)
class Input(InputCovariance):
    by_sample: ClassVar[bool] = False

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder(shape, settings)

    @classmethod
    def ram(cls, load: Load, settings: Settings) -> Ram:
        return Covariance.ram(load.shape.groups, load.shape.columns, settings)

    @classmethod
    def may_thin(cls, shapes: list[Shape], settings: Settings) -> bool:
        """Only if the budget cannot hold the covariances whole, even in 16 bits."""
        whole = sum(2 * shape.groups * shape.columns**2 for shape in shapes)
        return settings.budget is not None and whole > settings.budget

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        return AlongBasis(self._passes(settings))(gradient)

    def projector(self, shape: Shape, settings: Settings) -> RowWise:
        """With most directions kept, one product with α(C + αI)⁻¹ beats two with the basis."""
        packed = AlongBasis(self._passes(settings))
        small = shape.columns <= _FEW_COLUMNS
        if not small and (settings.budget or 2 * self.values.shape[1] <= shape.columns):
            return packed
        identity = torch.eye(shape.columns).to(self.like).expand(shape.groups, -1, -1)
        return FromTheRight(packed(identity).to(identity).mT.contiguous())

    def of_first(self, columns: int) -> "Input":
        """For a layer that has only so many of these inputs, as one without the bias has."""
        if columns == self.basis.shape[2]:
            return self
        cut = Spectrum(self.values, self.basis[..., :columns], self.rest)
        whole = Input(*cut.plus(Spectrum.uniform(torch.zeros_like(self.rest), columns)))
        return whole.halved() if self.basis.element_size() == 2 else whole

    def truncated(self, floor: float, shape: Shape) -> tuple["Input", float]:
        spectrum, kept = self.spectrum.truncated(floor)
        # Beside what was dropped, bfloat16's rounding is small, and its products are faster.
        coarse = kept < _NEARLY_ALL and shape.groups == 1 and spectrum.basis.dtype == torch.float16
        basis = spectrum.basis.bfloat16() if coarse else spectrum.basis
        return Input(spectrum.values, basis, spectrum.rest), kept


class _Builder:
    def __init__(self, shape: Shape, settings: Settings) -> None:
        self.inputs = Covariance(shape.groups, shape.columns, settings)

    def add(self, factors: Factors) -> None:
        self.inputs.add(factors.weighted_inputs())

    def finish(self) -> Input:
        return Input(*self.inputs.spectrum())


METHOD = Input

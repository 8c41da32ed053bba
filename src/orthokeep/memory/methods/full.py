"""`full`: keep A, and apply Eq. 1, P = I − A(AᵀA + αI)⁻¹Aᵀ."""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from orthokeep.layer import Shape
from orthokeep.memory.base import LayerMemory
from orthokeep.memory.columns import Columns, gram_eigenpairs, with_free_rows
from orthokeep.memory.settings import Settings


@dataclass(frozen=True)
class Full(LayerMemory):
    keeps_samples: ClassVar[bool] = True

    columns: Tensor  # (samples, parameters): Aᵀ
    values: Tensor  # (rank,): the eigenvalues of AᵀA, in float64
    vectors: Tensor  # (rank, samples): its eigenvectors, in float64

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder(shape, settings)

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        overlaps = (self.columns @ gradient.flatten()).double()
        mix = (self.vectors @ overlaps / (self.values + settings.shift)) @ self.vectors
        return gradient - (mix.to(gradient) @ self.columns).view_as(gradient)

    def grown(self, old: Shape, new: Shape) -> "Full":
        return replace(self, columns=with_free_rows(self.columns, old, new))


class _Builder(Columns):
    def finish(self, previous: LayerMemory | None) -> Full:
        columns = self.take(previous.columns if isinstance(previous, Full) else None)
        return Full(columns, *gram_eigenpairs(columns))


METHOD = Full

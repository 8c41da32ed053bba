"""`neig` (NEig-OWM): Eq. 10, P + ω(I − UUᵀ), where U spans the columns of A.

The null space, I − UUᵀ, is far larger than U and stays implicit.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from orthokeep.layer import Shape
from orthokeep.memory.base import LayerMemory
from orthokeep.memory.columns import Columns, as_columns, eigenpairs, with_free_rows, without
from orthokeep.memory.settings import Settings


@dataclass(frozen=True)
class NEig(LayerMemory):
    keeps_samples: ClassVar[bool] = True

    values: Tensor  # (rank,): the eigenvalues λ > 0 of AAᵀ
    basis: Tensor  # (rank, parameters): Uᵀ

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder(shape, settings)

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        omega = settings.omega
        shares = (self.values / (self.values + settings.shift) + omega) / (1 + omega)
        return (1 + omega) * without(gradient, self.basis, shares)

    def grown(self, old: Shape, new: Shape) -> "NEig":
        return replace(self, basis=with_free_rows(self.basis, old, new))


class _Builder(Columns):
    def finish(self, previous: LayerMemory | None) -> NEig:
        old = as_columns(previous.values, previous.basis) if isinstance(previous, NEig) else None
        return NEig(*eigenpairs(self.take(old)))


METHOD = NEig

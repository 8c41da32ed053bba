"""`neig` (NEig-OWM): Eq. 10, P + ω(I − UUᵀ), where U spans the columns of A.

The null space, I − UUᵀ, is far larger than U and stays implicit.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from orthokeep.core.factors import Factors
from orthokeep.core.layer import Shape
from orthokeep.core.memory.base import LayerMemory, Load, Ram, unit_scale
from orthokeep.core.memory.columns import as_columns, eigenpairs, with_free_parameters
from orthokeep.core.memory.settings import Settings


@dataclass(frozen=True)
class NEig(LayerMemory):
    keeps_samples: ClassVar[bool] = True

    values: Tensor  # (rank,): the eigenvalues λ > 0 of AAᵀ
    basis: Tensor  # (rank, parameters): Uᵀ

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder()

    @classmethod
    def ram(cls, load: Load, settings: Settings) -> Ram:
        size = math.prod(load.shape)
        return Ram(load.samples * size, 2 * load.samples * size + 8 * min(load.samples, size) ** 2)

    @property
    def empty(self) -> bool:
        return not self.values.any()

    def normalised(self, shape: Shape) -> "NEig":
        return replace(self, values=self.values * unit_scale(self.values.sum(), math.prod(shape)))

    def plus(self, other: "NEig", shape: Shape) -> "NEig":
        return NEig(*eigenpairs(torch.cat([as_columns(n.values, n.basis) for n in (self, other)])))

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        omega, basis = settings.omega, self.basis.to(gradient.dtype)
        shares = self.values / (self.values + settings.shift) + omega
        removed = (basis @ gradient.flatten() * shares) @ basis
        return (1 + omega) * gradient - removed.view(gradient.shape)

    def grown(self, old: Shape, new: Shape) -> "NEig":
        return replace(self, basis=with_free_parameters(self.basis, old, new))


class _Builder:
    def __init__(self) -> None:
        self.blocks: list[Tensor] = []

    def add(self, factors: Factors) -> None:
        self.blocks.append(factors.gradients().flatten(1))

    def finish(self) -> NEig:
        columns, self.blocks = torch.cat(self.blocks), []
        return NEig(*eigenpairs(columns))


METHOD = NEig

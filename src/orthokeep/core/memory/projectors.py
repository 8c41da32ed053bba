"""Projections worked out in advance, for a loop that applies them many times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from orthokeep.core.memory.rounding import Pass
from orthokeep.core.modes import has_bfloat16

Projector = Callable[[Tensor], Tensor]  # of a (groups, rows, columns) matrix, giving a new one

_BFLOAT16_COST = 0.35  # of a product, against float32


@dataclass(frozen=True)
class Elementwise:
    shrinkage: Tensor  # (groups, rows, columns)

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self.shrinkage


@dataclass(frozen=True)
class FromTheRight:
    matrix: Tensor  # (groups, columns, columns): P, transposed

    @property
    def cost(self) -> float:
        return self.matrix.numel()

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient @ self.matrix.mT  # which reads it row by row, and is faster


class AlongBasis:
    """Its result is in bfloat16 if the basis is, and the CPU has instructions for that."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        self.passes, basis = passes, passes[0].basis
        coarse = basis.dtype == torch.bfloat16 and has_bfloat16(basis.device)
        self.cost = 2 * sum(one.basis.numel() for one in passes) * (_BFLOAT16_COST if coarse else 1)
        self.coarse = [
            (one.basis[0], (one.along - one.elsewhere)[0], float(one.elsewhere))
            for one in (passes if coarse else ())
        ]

    def __call__(self, gradient: Tensor) -> Tensor:
        if self.coarse:
            rows = gradient[0].to(torch.bfloat16, copy=True)
            for basis, extra, elsewhere in self.coarse:
                rows.addmm_((rows @ basis.T).mul_(extra), basis, beta=elsewhere)
            return rows[None]
        for shrink in self.passes:
            gradient = shrink(gradient)
        return gradient


# These act on each row alike, whatever the number of rows, at a `cost` in multiplications a row.
RowWise = FromTheRight | AlongBasis

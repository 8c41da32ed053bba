"""Projections worked out in advance, for a loop that applies them many times."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Projector = Callable[[Tensor], Tensor]  # of a (groups, rows, columns) matrix


@dataclass(frozen=True)
class Elementwise:
    shrinkage: Tensor  # (groups, rows, columns)

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self.shrinkage


@dataclass(frozen=True)
class FromTheRight:
    matrix: Tensor  # (groups, columns, columns), symmetric

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient @ self.matrix

"""Projections worked out in advance, for a loop that applies them many times."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

Projector = Callable[[Tensor], Tensor]  # of a (groups, rows, columns) matrix


class Elementwise(NamedTuple):
    shrinkage: Tensor  # (groups, rows, columns)

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self.shrinkage


class FromTheRight(NamedTuple):
    matrix: Tensor  # (groups, columns, columns), symmetric

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient @ self.matrix

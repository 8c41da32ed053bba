"""The algebra that the methods built on A itself share.

A is held transposed, as (samples, parameters), so that a sample or a direction is contiguous.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.layer import Factors, Shape
from orthokeep.memory.base import task_scale
from orthokeep.memory.settings import Settings

_CHUNK = 2**13  # parameters converted to float64 at a time
_ZERO = 1e-13  # of the largest eigenvalue; below it lies rounding noise


class Columns:
    """Gathers the columns of one task's A."""

    def __init__(self, shape: Shape, settings: Settings) -> None:
        self.settings = settings
        self.blocks: list[Tensor] = []
        self.trace = torch.zeros((), dtype=torch.float64)

    def add(self, factors: Factors) -> None:
        self.blocks.append(factors.gradients().flatten(1))
        self.trace += self.blocks[-1].square().sum().cpu()

    def take(self, previous: Tensor | None) -> Tensor:
        """The earlier tasks' columns, then this task's at their scale. The blocks are let go."""
        scale = task_scale(self.trace, self.blocks[0].shape[1], self.settings)
        blocks, self.blocks = [block.mul_(scale**0.5) for block in self.blocks], []
        return torch.cat(blocks if previous is None else [previous.to(blocks[0]), *blocks])


def gram_eigenpairs(columns: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of AᵀA that are not zero, descending, and their eigenvectors as rows."""
    gram = columns.new_zeros(len(columns), len(columns), dtype=torch.float64)
    for chunk in columns.split(_CHUNK, 1):
        gram.addmm_(chunk := chunk.double(), chunk.T)
    values, vectors = torch.linalg.eigh(gram)
    kept = values > _ZERO * values[-1:]
    return values[kept].flip(0), vectors.T[kept].flip(0)


def eigenpairs(columns: Tensor, most: int | None = None) -> tuple[Tensor, Tensor]:
    """The same for AAᵀ, found through the small AᵀA."""
    values, mixes = (part[:most] for part in gram_eigenpairs(columns))
    mixes = mixes / values.sqrt()[:, None]
    basis = columns.new_empty(len(values), columns.shape[1])
    for chunk, out in zip(columns.split(_CHUNK, 1), basis.split(_CHUNK, 1), strict=True):
        out.copy_(mixes @ chunk.double())
    return values.to(columns.dtype), basis


def as_columns(values: Tensor, basis: Tensor) -> Tensor:
    """An A whose AAᵀ has these eigenpairs."""
    return values.sqrt()[:, None] * basis


def without(gradient: Tensor, basis: Tensor, shares: Tensor) -> Tensor:
    """The gradient, less a share of its component along each row of `basis`."""
    return gradient - ((basis @ gradient.flatten() * shares) @ basis).view_as(gradient)


def with_free_rows(columns: Tensor, old: Shape, new: Shape) -> Tensor:
    return F.pad(columns, (0, (new.rows - old.rows) * old.columns))

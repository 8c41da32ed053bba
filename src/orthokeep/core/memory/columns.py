"""The algebra that the methods built on A itself share.

A is held transposed, as (samples, parameters), so that a sample or a direction is contiguous.
"""

import math

import torch
from torch import Tensor

from orthokeep.arrays import with_zeros
from orthokeep.core.layer import Shape
from orthokeep.core.memory.eigen import ZERO, eigh

CHUNK = 2**13  # parameters converted to float64 at a time


def gram_of(columns: Tensor) -> Tensor:
    """AᵀA, in float64."""
    gram = columns.new_zeros(len(columns), len(columns), dtype=torch.float64)
    for chunk in columns.split(CHUNK, 1):
        gram.addmm_(chunk := chunk.double(), chunk.T)
    return gram


def gram_eigenpairs(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues that are not zero, descending, and their eigenvectors as rows."""
    values, vectors = eigh(gram)
    kept = values > ZERO * values[-1:]
    return values[kept].flip(0), vectors.T[kept].flip(0)


def eigenpairs(columns: Tensor, most: int | None = None) -> tuple[Tensor, Tensor]:
    """The same for AAᵀ, found through the smaller of it and AᵀA."""
    if len(columns) > columns.shape[1]:
        values, basis = (part[:most] for part in gram_eigenpairs(gram_of(columns.T)))
        return values.to(columns.dtype, copy=True), basis.to(columns.dtype, copy=True)
    values, mixes = (part[:most] for part in gram_eigenpairs(gram_of(columns)))
    mixes = mixes / values.sqrt()[:, None]
    basis = columns.new_empty(len(values), columns.shape[1])
    for chunk, out in zip(columns.split(CHUNK, 1), basis.split(CHUNK, 1), strict=True):
        out.copy_(mixes @ chunk.double())
    return values.to(columns.dtype, copy=True), basis


def as_columns(values: Tensor, basis: Tensor) -> Tensor:
    """An A whose AAᵀ has these eigenpairs."""
    return values.sqrt()[:, None] * basis


def with_free_parameters(columns: Tensor, old: Shape, new: Shape) -> Tensor:
    """However a layer grows, its new parameters come last."""
    return with_zeros(columns, math.prod(new) - math.prod(old))

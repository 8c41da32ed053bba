"""A covariance matrix for each group, held as its leading eigenpairs."""

from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.memory.base import share, worth_keeping


class Spectrum(NamedTuple):
    """The directions that are not kept all take the mean of their eigenvalues.

    So truncation preserves the trace, and what is dropped still has some protection.
    """

    values: Tensor  # (groups, kept), descending
    basis: Tensor  # (groups, kept, size)
    rest: Tensor  # (groups, 1)

    @classmethod
    def of(cls, covariance: Tensor) -> "Spectrum":
        values, vectors = torch.linalg.eigh(covariance.double())
        values, basis = values.flip(1).clamp(min=0), vectors.mT.flip(1).contiguous()
        # Directions that the samples do not span need no bytes: there, the eigenvalue is `rest`.
        noise = torch.finfo(covariance.dtype).eps * values[:, :1]
        rank = int((values > noise).any(0).sum())
        parts = values[:, :rank], basis[:, :rank], torch.zeros_like(values[:, :1])
        return cls(*(part.to(covariance.dtype, copy=True) for part in parts))

    @property
    def trace(self) -> Tensor:
        _, kept, size = self.basis.shape
        return self.values.sum() + (size - kept) * self.rest.sum()

    def dense(self) -> Tensor:
        matrix = self.basis.mT * (self.values - self.rest)[:, None] @ self.basis
        matrix.diagonal(dim1=1, dim2=2).add_(self.rest)
        return matrix

    def truncated(self, floor: float) -> tuple["Spectrum", float]:
        groups, kept, size = self.basis.shape
        bytes_each = groups * (size + 1) * self.basis.element_size()
        rank = worth_keeping(self.values.sum(0), self.trace, bytes_each, floor)
        if rank == kept:
            return self, 1.0
        dropped = self.values[:, rank:].sum(1, keepdim=True) + (size - kept) * self.rest
        result = Spectrum(self.values[:, :rank], self.basis[:, :rank], dropped / (size - rank))
        return result, share(result.values.sum(), self.trace)


class Covariance:
    """Sums vvᵀ over positions."""

    def __init__(self) -> None:
        self.sum = torch.empty(0)

    def add(self, vectors: Tensor) -> None:
        """`vectors` is (1, groups, positions, size)."""
        vectors = vectors[0]
        if not len(self.sum):
            self.sum = vectors.new_zeros(len(vectors), vectors.shape[2], vectors.shape[2])
        self.sum.baddbmm_(vectors.mT, vectors)

    @property
    def trace(self) -> Tensor:
        return self.sum.diagonal(dim1=1, dim2=2).sum()

    @property
    def size(self) -> int:
        return self.sum.shape[0] * self.sum.shape[1]

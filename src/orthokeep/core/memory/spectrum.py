"""A covariance matrix for each group, held as its leading eigenpairs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.core.memory.base import half, share, unit_scale, worth_keeping
from orthokeep.core.memory.columns import ZERO, with_zeros
from orthokeep.core.memory.eigen import eigh


class Spectrum(NamedTuple):
    """The directions that are not kept all take the mean of their eigenvalues.

    So truncation preserves the trace, and what is dropped still has some protection.
    """

    values: Tensor  # (groups, kept), descending
    basis: Tensor  # (groups, kept, size)
    rest: Tensor  # (groups, 1)

    @classmethod
    def of(cls, covariance: Tensor, dtype: torch.dtype) -> "Spectrum":
        values, vectors = _eigenpairs(covariance.double(), dtype)
        parts = values, vectors, values.new_zeros(len(values), 1)
        return cls(*(part.to(dtype) for part in parts))

    @classmethod
    def spanned(cls, rows: Tensor, dtype: torch.dtype) -> "Spectrum":
        """Of rowsᵀ·rows, found through the smaller of that and rows·rowsᵀ."""
        rows = rows.double()
        if rows.shape[1] >= rows.shape[2]:
            return cls.of(rows.mT @ rows, dtype)
        values, mixes = _eigenpairs(rows @ rows.mT, dtype)
        parts = values, F.normalize(mixes @ rows, dim=2, eps=1e-300), rows.new_zeros(len(rows), 1)
        return cls(*(part.to(dtype) for part in parts))

    @classmethod
    def uniform(cls, rest: Tensor, size: int) -> "Spectrum":
        return cls(rest.new_empty(len(rest), 0), rest.new_empty(len(rest), 0, size), rest)

    @property
    def trace(self) -> Tensor:
        _, kept, size = self.basis.shape
        return self.values.sum() + (size - kept) * self.rest.sum()

    def normalised(self) -> "Spectrum":
        scale = unit_scale(self.trace, self.basis.shape[0] * self.basis.shape[2])
        return Spectrum(self.values * scale, self.basis, self.rest * scale)

    def plus(self, other: "Spectrum") -> "Spectrum":
        above = [
            (s.values - s.rest).clamp(min=0).sqrt()[..., None] * s.basis for s in (self, other)
        ]
        values, basis, _ = Spectrum.spanned(torch.cat(above, 1), self.values.dtype)
        rest = self.rest + other.rest
        return Spectrum(values + rest, basis, rest)

    def minus(self, part: "Spectrum", times: float) -> "Spectrum":
        """Less a multiple of a part of it, within its own directions, which is where that lies.

        Truncation leaves errors, so no direction is allowed to fall below the rest.
        """
        own, rest = self.basis.double(), (self.rest - times * part.rest).clamp(min=0)
        theirs = part.basis.double() @ own.mT
        taken = theirs.mT @ ((part.values - part.rest).double()[..., None] * theirs)
        left = (self.values - self.rest).double().diag_embed() - times * taken
        values, mixes = _eigenpairs(left, self.values.dtype)
        return Spectrum(values.to(rest) + rest, (mixes @ own).to(rest), rest)

    def padded(self, groups: int, size: int) -> "Spectrum":
        """New groups are zero, and new elements count among the rest."""
        added = groups - len(self.rest)
        basis = with_zeros(self.basis, added, 0, size - self.basis.shape[2])
        values, rest = (with_zeros(part, added, 0) for part in (self.values, self.rest))
        return Spectrum(values, basis, rest)

    def halved(self) -> "Spectrum":
        return self._replace(basis=half(self.basis))

    def truncated(self, floor: float) -> tuple["Spectrum", float]:
        groups, kept, size = self.basis.shape
        bytes_each = groups * (size * self.basis.element_size() + self.values.element_size())
        rank = worth_keeping(self.values.sum(0), self.trace, bytes_each, floor)
        if rank == kept:
            return self, 1.0
        dropped = self.values[:, rank:].sum(1, keepdim=True) + (size - kept) * self.rest
        result = Spectrum(self.values[:, :rank], self.basis[:, :rank], dropped / (size - rank))
        # One direction left over is described by `rest` exactly.
        return result, share(result.values.sum(), self.trace) if size - rank > 1 else 1.0


def _eigenpairs(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Descending, with the vectors as rows, and without those that are noise in `dtype`."""
    values, vectors = eigh(matrix)
    values = values.flip(1)
    real = values > max(torch.finfo(dtype).eps, ZERO) * values[:, :1]
    rank = int(real.any(0).sum())
    return (values * real)[:, :rank].contiguous(), vectors.mT.flip(1)[:, :rank].clone(
        memory_format=torch.contiguous_format
    )

"""A covariance matrix for each group, held as its leading eigenpairs."""

from typing import Any, NamedTuple

from orthokeep.arrays import Array, cast, copied, double, library_of, with_zeros, zeros
from orthokeep.core.memory.base import half, share, unit_scale, worth_keeping
from orthokeep.core.memory.eigen import ZERO, eigh


class Spectrum(NamedTuple):
    """The directions that are not kept all take the mean of their eigenvalues.

    So truncation preserves the trace, and what is dropped still has some protection.
    """

    values: Array  # (groups, kept), descending
    basis: Array  # (groups, kept, size)
    rest: Array  # (groups, 1)

    @classmethod
    def of(cls, covariance: Array, dtype: Any) -> "Spectrum":
        values, vectors = _eigenpairs(double(covariance), dtype)
        parts = values, vectors, zeros(values, len(values), 1)
        return cls(*(cast(part, dtype) for part in parts))

    @classmethod
    def spanned(cls, rows: Array, dtype: Any) -> "Spectrum":
        """Of rowsᵀ·rows, found through the smaller of that and rows·rowsᵀ."""
        rows = double(rows)
        if rows.shape[1] >= rows.shape[2]:
            return cls.of(rows.swapaxes(1, 2) @ rows, dtype)
        values, mixes = _eigenpairs(rows @ rows.swapaxes(1, 2), dtype)
        basis = mixes @ rows
        basis /= library_of(basis).linalg.vector_norm(basis, axis=2)[..., None].clip(min=1e-300)
        return cls(*(cast(part, dtype) for part in (values, basis, zeros(rows, len(rows), 1))))

    @classmethod
    def uniform(cls, rest: Array, size: int) -> "Spectrum":
        return cls(zeros(rest, len(rest), 0), zeros(rest, len(rest), 0, size), rest)

    @property
    def trace(self) -> Array:
        _, kept, size = self.basis.shape
        return self.values.sum() + (size - kept) * self.rest.sum()

    def normalised(self) -> "Spectrum":
        scale = unit_scale(self.trace, self.basis.shape[0] * self.basis.shape[2])
        return Spectrum(self.values * scale, self.basis, self.rest * scale)

    def plus(self, other: "Spectrum") -> "Spectrum":
        xp, dtype = library_of(self.values), self.values.dtype
        above = [
            xp.sqrt((one.values - one.rest).clip(min=0))[..., None] * cast(one.basis, dtype)
            for one in (self, other)
        ]
        values, basis, _ = Spectrum.spanned(xp.concat(above, axis=1), dtype)
        rest = self.rest + other.rest
        return Spectrum(values + rest, basis, rest)

    def minus(self, part: "Spectrum", times: float) -> "Spectrum":
        """Less a multiple of a part of it, within its own directions, which is where that lies.

        Truncation leaves errors, so no direction is allowed to fall below the rest.
        """
        own, rest = double(self.basis), (self.rest - times * part.rest).clip(min=0)
        theirs, diagonal = double(part.basis) @ own.swapaxes(1, 2), [*range(own.shape[1])]
        left = (
            -times * theirs.swapaxes(1, 2) @ (double(part.values - part.rest)[..., None] * theirs)
        )
        left[:, diagonal, diagonal] += double(self.values - self.rest)
        values, mixes = _eigenpairs(left, rest.dtype)
        return Spectrum(cast(values, rest.dtype) + rest, cast(mixes @ own, rest.dtype), rest)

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
        bytes_each = groups * (size * self.basis.itemsize + self.values.itemsize)
        rank = worth_keeping(self.values.sum(0), self.trace, bytes_each, floor)
        if rank == kept:
            return self, 1.0
        dropped = self.values[:, rank:].sum(1)[:, None] + (size - kept) * self.rest
        result = Spectrum(self.values[:, :rank], self.basis[:, :rank], dropped / (size - rank))
        # One direction left over is described by `rest` exactly.
        return result, share(result.values.sum(), self.trace) if size - rank > 1 else 1.0


def _eigenpairs(matrix: Array, dtype: Any) -> tuple[Array, Array]:
    """Descending, with the vectors as rows, and without those that are noise in `dtype`."""
    xp, (values, vectors) = library_of(matrix), eigh(matrix)
    values = xp.flip(values, axis=1)
    real = values > max(float(xp.finfo(dtype).eps), ZERO) * values[:, :1]
    rank = int(real.any(0).sum())
    rows = xp.flip(vectors.swapaxes(1, 2), axis=1)
    return copied((values * real)[:, :rank]), copied(rows[:, :rank])

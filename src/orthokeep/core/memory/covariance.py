"""Summing vvᵀ over positions, in RAM that does not grow with them."""

import torch
from torch import Tensor

from orthokeep.core.memory.base import Ram
from orthokeep.core.memory.eigen import eigh
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.spectrum import Spectrum

_LEAST_WIDTH = 256
_NOISE = 4  # rounding errors of a sum, in units of the last place


class Covariance:
    """Holds C itself, unless the budget could keep only a small part of it.

    Then it holds the sketch CΩ for a narrow random Ω, from which Nyström's formula gives the
    leading eigenpairs. That is exact whenever all of C's eigenpairs fit in the budget.

    While the vectors take less room than that, it holds them instead. Their eigenpairs come from
    a smaller matrix, which is far cheaper.
    """

    def __init__(self, groups: int, size: int, settings: Settings) -> None:
        self.shape, self.width = (groups, size), _width(groups, size, settings)
        self.sum = self.trace = self.probes = torch.empty(0)
        self.held: list[Tensor] = []
        self.count = 0

    @staticmethod
    def ram(groups: int, size: int, settings: Settings) -> Ram:
        width = _width(groups, size, settings)
        numbers = groups * size * width
        return Ram(numbers if width == size else 2 * numbers, 8 * numbers)

    @property
    def empty(self) -> bool:
        return not (self.held or len(self.sum))

    def add(self, vectors: Tensor) -> None:
        """`vectors` is (1, groups, positions, size)."""
        self.count += vectors.shape[2]
        if self.count < self.width:
            self.held.append(vectors[0].clone())
        else:
            self._sum(torch.cat([*self.held, vectors[0]], 1) if self.held else vectors[0])
            self.held.clear()

    def _sum(self, vectors: Tensor) -> None:
        groups, size = self.shape
        if not len(self.sum):
            self.sum = vectors.new_zeros(groups, size, self.width)
            if self.width < size:
                generator = torch.Generator().manual_seed(0)
                self.probes = torch.randn(size, self.width, generator=generator).to(vectors)
                self.trace = vectors.new_zeros(groups, 1)
        if self.width == size:
            self.sum.baddbmm_(vectors.mT, vectors)
        else:
            self.sum.baddbmm_(vectors.mT, vectors @ self.probes)
            self.trace += vectors.square().sum((1, 2))[:, None]

    def spectrum(self) -> Spectrum:
        if self.held:
            return Spectrum.spanned(torch.cat(self.held, 1), self.held[0].dtype)
        dtype, size = self.sum.dtype, self.shape[1]
        if self.width == size:
            return Spectrum.of(self.sum, dtype)
        sketch = self.sum.double()
        core = self.probes.double().T @ sketch
        values, vectors = eigh((core + core.mT) / 2)
        real = values > _NOISE * torch.finfo(dtype).eps * values[:, -1:]
        weighted = vectors * values.rsqrt().where(real, 0)[:, None]
        values, basis, _ = Spectrum.spanned((sketch @ weighted).mT, dtype)
        # The sketch misses a share of every direction, so each gets the same part of it back.
        rest = (self.trace - values.sum(1, keepdim=True)) / size
        rest = rest.where(rest * size > torch.finfo(dtype).eps ** 0.5 * self.trace, 0)
        return Spectrum(values + rest, basis, rest)


def _width(groups: int, size: int, settings: Settings) -> int:
    """As many directions as the whole budget holds in 16 bits, if that is the cheaper way."""
    most = max(settings.budget // (2 * groups * size), _LEAST_WIDTH) if settings.budget else size
    return most if 2 * most < size else size

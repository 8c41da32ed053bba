"""`lowrank` (the paper's "LoRA"): Eq. 1 on the best approximation of A of a given rank."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from orthokeep.core.factors import Factors
from orthokeep.core.layer import Shape
from orthokeep.core.memory.base import (
    LayerMemory,
    Load,
    Ram,
    half,
    share,
    unit_scale,
    worth_keeping,
)
from orthokeep.core.memory.columns import as_columns, eigenpairs, with_free_parameters
from orthokeep.core.memory.rounding import Pass
from orthokeep.core.memory.settings import Settings

# Columns are gathered beyond twice the rank, up to either limit, before the weakest directions are
# dropped. With fewer samples, the result is the exact truncated SVD; with more, an incremental one.
_SPARE_COLUMNS, _SPARE_NUMBERS = 256, 2**26


@dataclass(frozen=True)
class LowRank(LayerMemory):
    values: Tensor  # (rank,): the squared singular values, descending
    basis: Tensor  # (rank, parameters): the left singular vectors
    trace: Tensor  # of the whole AAᵀ

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder(shape, settings)

    @classmethod
    def ram(cls, load: Load, settings: Settings) -> Ram:
        numbers = min(load.samples, _room(load.shape, settings)) * math.prod(load.shape)
        return Ram(numbers, 2 * numbers)

    @property
    def empty(self) -> bool:
        return not self.values.any()

    def normalised(self, shape: Shape) -> "LowRank":
        scale = unit_scale(self.trace, math.prod(shape))
        return LowRank(self.values * scale, self.basis, self.trace * scale)

    def plus(self, other: "LowRank", shape: Shape) -> "LowRank":
        columns = torch.cat([as_columns(one.values, one.basis) for one in (self, other)])
        return LowRank(*eigenpairs(columns), self.trace + other.trace)

    def completed(self, settings: Settings) -> "LowRank":
        return self._leading(settings.rank).copied()

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        along, row = settings.shift / (self.values + settings.shift), gradient.reshape(1, 1, -1)
        for shrink in Pass(self.basis[None], along[None, None], along.new_ones(1, 1, 1)).split():
            row = shrink(row)
        return row.view(gradient.shape)

    def grown(self, old: Shape, new: Shape) -> "LowRank":
        return replace(self, basis=with_free_parameters(self.basis, old, new))

    def halved(self) -> "LowRank":
        return replace(self, basis=half(self.basis))

    def truncated(self, floor: float, shape: Shape) -> tuple["LowRank", float]:
        bytes_each = self.basis.shape[1] * self.basis.element_size() + self.values.element_size()
        result = self._leading(worth_keeping(self.values, self.trace, bytes_each, floor))
        return result, share(result.values.sum(), self.trace)

    def _leading(self, rank: int) -> "LowRank":
        return LowRank(self.values[:rank], self.basis[:rank], self.trace)


def _room(shape: Shape, settings: Settings) -> int:
    spare = min(_SPARE_COLUMNS, _SPARE_NUMBERS // math.prod(shape))
    return 2 * settings.rank + max(spare, settings.rank)


class _Builder:
    def __init__(self, shape: Shape, settings: Settings) -> None:
        self.room, self.kept = _room(shape, settings), 2 * settings.rank
        self.blocks: list[Tensor] = []
        self.trace = 0.0

    def add(self, factors: Factors) -> None:
        self.blocks.append(factors.gradients().flatten(1))
        self.trace += float(self.blocks[-1].square().sum())
        if sum(map(len, self.blocks)) > self.room:
            self.blocks = [as_columns(*eigenpairs(torch.cat(self.blocks), self.kept))]

    def finish(self) -> LowRank:
        values, basis = eigenpairs(torch.cat(self.blocks))
        return LowRank(values, basis, values.new_tensor(self.trace))


METHOD = LowRank

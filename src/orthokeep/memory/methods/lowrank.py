"""`lowrank` (the paper's "LoRA"): Eq. 1 on the best approximation of A of a given rank."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from orthokeep.layer import Factors, Shape
from orthokeep.memory.base import LayerMemory, share, worth_keeping
from orthokeep.memory.columns import Columns, as_columns, eigenpairs, with_free_rows, without
from orthokeep.memory.settings import Settings

# Columns gathered beyond twice the rank before the weakest directions are dropped. With fewer
# samples than that, the result is the exact truncated SVD; with more, an incremental one.
_SPARE_COLUMNS = 256


@dataclass(frozen=True)
class LowRank(LayerMemory):
    values: Tensor  # (rank,): the squared singular values, descending
    basis: Tensor  # (rank, parameters): the left singular vectors

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder(shape, settings)

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        return without(gradient, self.basis, self.values / (self.values + settings.shift))

    def grown(self, old: Shape, new: Shape) -> "LowRank":
        return replace(self, basis=with_free_rows(self.basis, old, new))

    def truncated(self, floor: float, shape: Shape) -> tuple["LowRank", float]:
        trace = self.values.sum()
        bytes_each = (self.basis.shape[1] + 1) * self.basis.element_size()
        rank = worth_keeping(self.values, trace, bytes_each, floor)
        return LowRank(self.values[:rank], self.basis[:rank]), share(
            self.values[:rank].sum(), trace
        )


class _Builder(Columns):
    def add(self, factors: Factors) -> None:
        super().add(factors)
        kept = 2 * self.settings.rank
        if sum(map(len, self.blocks)) > kept + _SPARE_COLUMNS:
            self.blocks = [as_columns(*eigenpairs(torch.cat(self.blocks), kept))]

    def finish(self, previous: LayerMemory | None) -> LowRank:
        old = as_columns(previous.values, previous.basis) if isinstance(previous, LowRank) else None
        return LowRank(*eigenpairs(self.take(old), self.settings.rank))


METHOD = LowRank

"""`fisher`: keep d = diag(AAᵀ), and shrink each element by α/(d + α).

That is Eq. 1 with A = diag(√d). Under a budget, only the largest elements are kept, with their
places, and the others share their mean.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.layer import Factors, Shape
from orthokeep.memory.base import LayerMemory, share, task_scale
from orthokeep.memory.settings import Settings


@dataclass(frozen=True)
class Fisher(LayerMemory):
    values: Tensor  # (parameters,), or (kept,) when truncated
    places: Tensor  # (kept,): where the values belong; empty when nothing is truncated
    rest: Tensor  # (1,): the value everywhere else; empty when nothing is truncated

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder(shape, settings)

    @classmethod
    def whole(cls, diagonal: Tensor) -> "Fisher":
        return cls(diagonal, diagonal.new_empty(0, dtype=torch.int32), diagonal.new_empty(0))

    def diagonal(self, size: int) -> Tensor:
        if not len(self.rest):
            return self.values
        return self.rest.repeat(size).index_put_((self.places,), self.values)

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        diagonal = self.diagonal(gradient.numel()).view_as(gradient)
        return gradient * settings.shift / (diagonal + settings.shift)

    def grown(self, old: Shape, new: Shape) -> "Fisher":
        size = math.prod(old)
        return Fisher.whole(F.pad(self.diagonal(size), (0, math.prod(new) - size)))

    def truncated(self, floor: float, shape: Shape) -> tuple["Fisher", float]:
        diagonal = self.diagonal(math.prod(shape))
        trace = diagonal.sum()
        bytes_each = diagonal.element_size() + self.places.element_size()
        kept = diagonal > floor * bytes_each * float(trace) if trace else diagonal > 0
        if (int(kept.sum()) + 1) * bytes_each >= diagonal.nbytes:
            return Fisher.whole(diagonal), 1.0
        values, rest = diagonal[kept], diagonal[~kept].mean(0, keepdim=True)
        return Fisher(values, kept.nonzero()[:, 0].int(), rest), share(values.sum(), trace)


class _Builder:
    def __init__(self, shape: Shape, settings: Settings) -> None:
        self.settings = settings
        self.diagonal = torch.zeros(())

    def add(self, factors: Factors) -> None:
        for sample in zip(*(part.split(1) for part in factors), strict=True):
            self.diagonal = self.diagonal + Factors(*sample).gradients().flatten().square()

    def finish(self, previous: LayerMemory | None) -> Fisher:
        size = len(self.diagonal)
        diagonal = self.diagonal * task_scale(self.diagonal.sum(), size, self.settings)
        if isinstance(previous, Fisher):
            diagonal += previous.diagonal(size)
        return Fisher.whole(diagonal)


METHOD = Fisher

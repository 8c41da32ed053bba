"""`fisher`: keep d = diag(AAᵀ), and shrink each element by α/(d + α).

That is Eq. 1 with A = diag(√d). Under a budget, only the largest elements are kept, with their
places, and the others share their mean.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from orthokeep.core.factors import Factors
from orthokeep.core.layer import Shape
from orthokeep.core.memory.base import LayerMemory, Load, Ram, half, share, unit_scale
from orthokeep.core.memory.columns import with_free_parameters
from orthokeep.core.memory.projectors import Elementwise, Projector
from orthokeep.core.memory.settings import Settings


@dataclass(frozen=True)
class Fisher(LayerMemory):
    rest: Tensor  # (1,): the value outside `places`; empty when nothing is truncated
    values: Tensor  # (parameters,), or (kept,) when truncated
    places: Tensor  # (kept,): where the values belong; empty when nothing is truncated

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder()

    @classmethod
    def ram(cls, load: Load, settings: Settings) -> Ram:
        return Ram(size := math.prod(load.shape), 3 * size)

    @classmethod
    def whole(cls, diagonal: Tensor) -> "Fisher":
        return cls(diagonal.new_empty(0), diagonal, diagonal.new_empty(0, dtype=torch.int32))

    def diagonal(self, shape: Shape) -> Tensor:
        values = self.values.to(self.like)
        if not len(self.rest):
            return values
        return self.rest.repeat(math.prod(shape)).index_put_((self.places,), values)

    @property
    def empty(self) -> bool:
        return not (self.values.any() or self.rest.any())

    def normalised(self, shape: Shape) -> "Fisher":
        diagonal = self.diagonal(shape)
        return Fisher.whole(diagonal * unit_scale(diagonal.sum(), len(diagonal)))

    def plus(self, other: "Fisher", shape: Shape) -> "Fisher":
        return Fisher.whole(self.diagonal(shape) + other.diagonal(shape))

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        return self._shrinking(Shape(*gradient.shape), settings)(gradient)

    def projector(self, shape: Shape, settings: Settings) -> Projector:
        return (super().projector if settings.budget else self._shrinking)(shape, settings)

    def _shrinking(self, shape: Shape, settings: Settings) -> Elementwise:
        shifted = self.diagonal(shape).view(shape) + settings.shift
        return Elementwise(shifted.reciprocal_().mul_(settings.shift))

    def grown(self, old: Shape, new: Shape) -> "Fisher":
        if len(self.rest):  # still sparse, with a zero for each new parameter
            places = torch.arange(math.prod(old), math.prod(new)).to(self.places)
            values = with_free_parameters(self.values, old, new)
            return Fisher(self.rest, values, torch.cat([self.places, places]))
        return replace(self, values=with_free_parameters(self.values, old, new))

    def halved(self) -> "Fisher":
        return replace(self, values=half(self.values, "bfloat16"))  # for its range

    def truncated(self, floor: float, shape: Shape) -> tuple["Fisher", float]:
        diagonal = self.diagonal(shape)
        trace, each = diagonal.sum(), self.values.element_size()
        bytes_each = each + self.places.element_size()
        kept = diagonal > floor * bytes_each * float(trace) if trace else diagonal > 0
        sparse = int(kept.count_nonzero()) * bytes_each + self.rest.element_size()
        if sparse >= len(diagonal) * each:
            return replace(Fisher.whole(diagonal), values=diagonal.to(self.values)), 1.0
        places = kept.nonzero()[:, 0]
        rest = diagonal.masked_fill(kept, 0).sum(0, keepdim=True) / (len(diagonal) - len(places))
        values = diagonal[places]
        return Fisher(rest, values.to(self.values), places.int()), share(values.sum(), trace)


class _Builder:
    def __init__(self) -> None:
        self.sum = torch.empty(0)

    def add(self, factors: Factors) -> None:
        squares = factors.squares().flatten()
        self.sum = self.sum.add_(squares) if len(self.sum) else squares

    def finish(self) -> Fisher:
        return Fisher.whole(self.sum)


METHOD = Fisher

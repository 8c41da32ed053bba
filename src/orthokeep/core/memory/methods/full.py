"""`full`: keep A, and apply Eq. 1, P = I − A(AᵀA + αI)⁻¹Aᵀ.

A sample's gradient is Σδxᵀ over its positions. Where its factors take fewer bytes than their
product, as in any plain linear layer, they are kept in its place, and A is never built.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.arrays import with_zeros
from orthokeep.core.factors import Factors
from orthokeep.core.layer import Shape
from orthokeep.core.memory.base import LayerMemory, Load, Ram, unit_scale
from orthokeep.core.memory.columns import CHUNK, gram_eigenpairs, gram_of
from orthokeep.core.memory.settings import Settings


@dataclass(frozen=True)
class Full(LayerMemory):
    keeps_samples: ClassVar[bool] = True

    inputs: Tensor  # (samples, groups, positions, columns); without deltas, the gradients
    deltas: Tensor  # (samples, groups, positions, rows), or empty
    values: Tensor  # (rank,): the eigenvalues of AᵀA, in float64
    vectors: Tensor  # (rank, samples): its eigenvectors, in float64

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder()

    @classmethod
    def ram(cls, load: Load, settings: Settings) -> Ram:
        groups, rows, columns = load.shape
        each = groups * min(load.positions * (rows + columns) or rows * columns, rows * columns)
        held = load.samples * each
        return Ram(held + 2 * load.samples**2, held + 8 * load.samples**2)

    @classmethod
    def of(cls, factors: Factors) -> "Full":
        """With no eigenpairs yet."""
        inputs, deltas = factors
        vectors = inputs.new_empty(0, len(inputs), dtype=torch.float64)
        deltas = inputs.new_empty(0) if deltas is None else deltas
        return cls(inputs, deltas, vectors.new_empty(0), vectors)

    @property
    def factors(self) -> Factors:
        return Factors(self.inputs, self.deltas if self.deltas.ndim > 1 else None)

    @property
    def empty(self) -> bool:
        return not all(part.any() for part in self.factors if part is not None)

    def normalised(self, shape: Shape) -> "Full":
        x, delta = self.factors
        # ‖Σδxᵀ‖² is the sum of (δᵢ·δⱼ)(xᵢ·xⱼ) over all pairs of a sample's positions.
        trace = x.square().sum() if delta is None else (x @ x.mT * (delta @ delta.mT)).sum()
        return Full.of(Factors(x * unit_scale(trace, math.prod(shape)) ** 0.5, delta))

    def plus(self, other: "Full", shape: Shape) -> "Full":
        return Full.of(_stacked([self.factors, other.factors]))

    def completed(self, settings: Settings) -> "Full":
        return Full(self.inputs, self.deltas, *gram_eigenpairs(_gram(self.factors)))

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        def solved(overlaps: Tensor) -> Tensor:
            inside = self.vectors @ overlaps.double() / (self.values + settings.shift)
            return (inside @ self.vectors).to(gradient)

        if self.factors.deltas is None:
            columns = self.inputs.flatten(1)
            mix = solved(columns @ gradient.flatten())
            return gradient - (mix @ columns).view(gradient.shape)
        samples = len(self.inputs)
        x, delta = (part.transpose(0, 1).flatten(1, 2) for part in (self.inputs, self.deltas))
        overlaps = (x @ gradient.mT).mul_(delta).unflatten(1, (samples, -1)).sum((0, 2, 3))
        mix = solved(overlaps).repeat_interleave(self.inputs.shape[2])
        return torch.baddbmm(gradient, (delta * mix[:, None]).mT, x, alpha=-1)

    def grown(self, old: Shape, new: Shape) -> "Full":
        groups, rows, columns = (after - before for before, after in zip(old, new, strict=True))
        if self.factors.deltas is None:
            return replace(self, inputs=with_zeros(self.inputs, groups, rows, columns))
        inputs = with_zeros(self.inputs, groups, 0, columns)
        return replace(self, inputs=inputs, deltas=with_zeros(self.deltas, groups, 0, rows))


def _smaller(factors: Factors) -> Factors:
    inputs, deltas = factors
    if deltas is not None:
        positions, rows, columns = *deltas.shape[2:], inputs.shape[3]
        if positions * (rows + columns) < rows * columns:
            return Factors(inputs, deltas.clone())  # a view would keep more than itself alive
    return Factors(factors.gradients(), None)


def _stacked(blocks: list[Factors]) -> Factors:
    """Samples with fewer positions than others are padded with zeros."""
    deltas = [block.deltas for block in blocks if block.deltas is not None]
    if len(deltas) < len(blocks):
        return Factors(torch.cat([block.gradients() for block in blocks]), None)
    positions = max(block.inputs.shape[2] for block in blocks)

    def stacked(parts: list[Tensor]) -> Tensor:
        return torch.cat([F.pad(part, (0, 0, 0, positions - part.shape[2])) for part in parts])

    return Factors(stacked([block.inputs for block in blocks]), stacked(deltas))


def _gram(factors: Factors) -> Tensor:
    inputs, deltas = factors
    if deltas is None:
        return gram_of(inputs.flatten(1))
    samples, groups, positions, columns = inputs.shape
    if groups == positions == 1:
        return gram_of(inputs.flatten(1)).mul_(gram_of(deltas.flatten(1)))
    gram = inputs.new_zeros(samples, samples, dtype=torch.float64)
    for rows in deltas.split(max(8 * CHUNK // (groups * columns), 1), 3):
        gram += gram_of((rows.mT @ inputs).flatten(1))
    return gram


class _Builder:
    def __init__(self) -> None:
        self.blocks: list[Factors] = []

    def add(self, factors: Factors) -> None:
        self.blocks.append(_smaller(factors))

    def finish(self) -> Full:
        blocks, self.blocks = self.blocks, []
        return Full.of(_stacked(blocks))


METHOD = Full

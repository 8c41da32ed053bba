"""`kronecker`: take AAᵀ as (S ⊗ C)/N, with C = Σxxᵀ and S = Σδδᵀ over N positions.

Projecting shrinks each direction of their product eigenbasis by α/(λ + α). A new row is given the
mean eigenvalue of S, so it stays as quiet on the old inputs as an average row. A layer whose
factors have no deltas takes S = I, which makes it the same as under `input`.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from orthokeep.core.factors import Factors
from orthokeep.core.layer import Shape
from orthokeep.core.memory.base import LayerMemory, Load, Ram
from orthokeep.core.memory.covariance import Covariance
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.spectrum import Spectrum


@dataclass(frozen=True)
class Kronecker(LayerMemory):
    by_sample: ClassVar[bool] = False

    input_values: Tensor
    input_basis: Tensor
    input_rest: Tensor
    output_values: Tensor
    output_basis: Tensor
    output_rest: Tensor
    count: Tensor  # N; under `damping`, each task counts as 1

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> "_Builder":
        return _Builder(shape, settings)

    @classmethod
    def ram(cls, load: Load, settings: Settings) -> Ram:
        groups, rows, columns = load.shape
        inputs = Covariance.ram(groups, columns, settings)
        outputs = Covariance.ram(groups, rows, settings) if load.positions else Ram(groups, 0)
        return Ram(inputs.held + outputs.held, max(inputs.working, outputs.working))

    @property
    def inputs(self) -> Spectrum:
        return Spectrum(self.input_values, self.input_basis, self.input_rest)

    @property
    def outputs(self) -> Spectrum:
        return Spectrum(self.output_values, self.output_basis, self.output_rest)

    @property
    def empty(self) -> bool:
        return not (self.inputs.trace and self.outputs.trace)

    def normalised(self, shape: Shape) -> "Kronecker":
        one = torch.ones_like(self.count)
        return Kronecker(*self.inputs.normalised(), *self.outputs.normalised(), one)

    def plus(self, other: "Kronecker", shape: Shape) -> "Kronecker":
        inputs, outputs = self.inputs.plus(other.inputs), self.outputs.plus(other.outputs)
        return Kronecker(*inputs, *outputs, self.count + other.count)

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        alpha = settings.shift * self.count.clamp(min=1)
        if self.input_basis.element_size() == 2:  # `rounding` has the reason
            return self._shrunk(self._shrunk(gradient, alpha, 0.5), alpha, 0.5)
        return self._shrunk(gradient, alpha, 1)

    def _shrunk(self, gradient: Tensor, alpha: Tensor, power: float) -> Tensor:
        (c, u, c_rest), (s, v, s_rest) = self.inputs, self.outputs
        u, v = u.to(gradient.dtype), v.to(gradient.dtype)

        def shrink(outputs: Tensor, inputs: Tensor) -> Tensor:
            return (alpha / (outputs[:, :, None] * inputs[:, None] + alpha)).pow_(power)

        # On each side a direction is either kept or among the rest, which makes four blocks.
        # Shrink everything as the last block, then correct the blocks that have a basis.
        neither = shrink(s_rest, c_rest)
        only_u, only_v = shrink(s_rest, c) - neither, shrink(s, c_rest) - neither
        both = shrink(s, c) - only_u - only_v - neither
        gu = gradient @ u.mT
        along_u = gu * only_u + v.mT @ (v @ gu * both)
        return gradient * neither + along_u @ u + v.mT @ (v @ gradient * only_v)

    def grown(self, old: Shape, new: Shape) -> "Kronecker":
        outputs = self.outputs.padded(new.groups, new.rows)
        if added := new.rows - old.rows:
            units = self.like.new_zeros(1, added, new.rows)
            units[0].diagonal(old.rows).fill_(1)
            above_rest = (self.outputs.trace / old.rows - self.output_rest).expand(1, added)
            outputs = outputs.plus(Spectrum(above_rest, units, torch.zeros_like(self.output_rest)))
        return Kronecker(*self.inputs.padded(new.groups, new.columns), *outputs, self.count)

    def halved(self) -> "Kronecker":
        return Kronecker(*self.inputs.halved(), *self.outputs.halved(), self.count)

    def truncated(self, floor: float, shape: Shape) -> tuple["Kronecker", float]:
        inputs, input_share = self.inputs.truncated(floor)
        outputs, output_share = self.outputs.truncated(floor)
        return Kronecker(*inputs, *outputs, self.count), input_share * output_share


class _Builder:
    def __init__(self, shape: Shape, settings: Settings) -> None:
        self.shape, self.positions = shape, 0
        self.inputs = Covariance(shape.groups, shape.columns, settings)
        self.outputs = Covariance(shape.groups, shape.rows, settings)

    def add(self, factors: Factors) -> None:
        self.inputs.add(factors.inputs)
        if factors.deltas is not None:
            self.outputs.add(factors.deltas)
            self.positions += factors.inputs.shape[2]

    def finish(self) -> Kronecker:
        inputs = self.inputs.spectrum()
        identity = Spectrum.uniform(torch.ones_like(inputs.rest), self.shape.rows)
        outputs = identity if self.outputs.empty else self.outputs.spectrum()
        count = inputs.rest.new_tensor(1 if self.outputs.empty else self.positions)
        return Kronecker(*inputs, *outputs, count)


METHOD = Kronecker

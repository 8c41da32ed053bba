"""`kronecker`: take AAᵀ as (S ⊗ C)/N, with C = Σxxᵀ and S = Σδδᵀ over N positions.

Projecting shrinks each direction of their product eigenbasis by α/(λ + α). A new row is given the
mean eigenvalue of S, so it stays as quiet on the old inputs as an average row.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.layer import Factors, Shape
from orthokeep.memory.base import LayerMemory, task_scale
from orthokeep.memory.covariance import Covariance, Spectrum
from orthokeep.memory.settings import Settings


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
        return _Builder(settings)

    @property
    def inputs(self) -> Spectrum:
        return Spectrum(self.input_values, self.input_basis, self.input_rest)

    @property
    def outputs(self) -> Spectrum:
        return Spectrum(self.output_values, self.output_basis, self.output_rest)

    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        (c, u, c_rest), (s, v, s_rest) = self.inputs, self.outputs
        alpha = settings.shift * self.count.clamp(min=1)

        def shrink(outputs: Tensor, inputs: Tensor) -> Tensor:
            return alpha / (outputs[:, :, None] * inputs[:, None] + alpha)

        # On each side a direction is either kept or among the rest, which makes four blocks.
        # Shrink everything as the last block, then correct the blocks that have a basis.
        neither = shrink(s_rest, c_rest)
        only_u, only_v = shrink(s_rest, c) - neither, shrink(s, c_rest) - neither
        both = shrink(s, c) - only_u - only_v - neither
        gu = gradient @ u.mT
        along_u = gu * only_u + v.mT @ (v @ gu * both)
        return gradient * neither + along_u @ u + v.mT @ (v @ gradient * only_v)

    def grown(self, old: Shape, new: Shape) -> "Kronecker":
        added = new.rows - old.rows
        covariance = F.pad(self.outputs.dense(), (0, added, 0, added))
        covariance[0].diagonal()[old.rows :] = self.outputs.trace / old.rows
        return Kronecker(*self.inputs, *Spectrum.of(covariance), self.count)

    def truncated(self, floor: float, shape: Shape) -> tuple["Kronecker", float]:
        inputs, input_share = self.inputs.truncated(floor)
        outputs, output_share = self.outputs.truncated(floor)
        return Kronecker(*inputs, *outputs, self.count), input_share * output_share


class _Builder:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.inputs, self.outputs, self.positions = Covariance(), Covariance(), 0

    def add(self, factors: Factors) -> None:
        self.inputs.add(factors.inputs)
        self.outputs.add(factors.deltas)
        self.positions += factors.inputs.shape[2]

    def finish(self, previous: LayerMemory | None) -> Kronecker:
        inputs, outputs = (
            part.sum * task_scale(part.trace, part.size, self.settings)
            for part in (self.inputs, self.outputs)
        )
        count = torch.tensor(self.positions if self.settings.alpha else 1).to(inputs)
        if isinstance(previous, Kronecker):
            inputs += previous.inputs.dense()
            outputs += previous.outputs.dense()
            count += previous.count
        return Kronecker(*Spectrum.of(inputs), *Spectrum.of(outputs), count)


METHOD = Kronecker

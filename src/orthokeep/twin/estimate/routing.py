"""A node's model as a linear Gaussian map from its inlet to its exits, over the whole window.

Flows are flat vectors, in the order (step, material), and the exits follow one another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from orthokeep.twin.gaussians import Gaussian, identity, tensor, zeros
from orthokeep.twin.machines import Machine
from orthokeep.twin.materials import Properties
from orthokeep.twin.topology import Window

_LEAST_OBJECTS = 0.1  # in a step: even a flow that is thought to be zero may bring one
_TINY = 1e-12


def lumpiness(flows: Tensor, materials: Sequence[Properties], seconds: float) -> Tensor:
    """The variance of flows that are made of single objects, each averaged over `seconds`."""
    lumps = tensor([one.mass * (1 + 4 * one.spread**2) for one in materials]) / seconds
    return (flows + _LEAST_OBJECTS * lumps) * lumps


@dataclass(frozen=True)
class Routing:
    """exits = matrix · inlet + bias · (offsets − their mean) + rest"""

    matrix: Tensor
    bias: Tensor
    rest: Gaussian
    shares: Tensor  # (steps, exits, materials)

    def besides_inlet(self, offsets: Gaussian) -> Gaussian:
        return self.rest.plus(Gaussian(0 * offsets.mean, offsets.covariance).through(self.bias))


@dataclass(frozen=True)
class Router:
    machine: Machine | None
    delay: float
    window: Window
    materials: Sequence[Properties]
    offsets: Tensor  # (exits, materials): what the node has found that its log-odds are off by

    def shares(self, flows: Tensor, set_points: Mapping[str, Tensor]) -> Tensor:
        if self.machine is None:
            return zeros(len(flows), 1, len(self.materials)) + 1
        shares = self.machine(flows, set_points, self.materials)
        return ((shares + _TINY).log() + self.offsets).softmax(1)

    def exits(self, flows: Tensor, set_points: Mapping[str, Tensor]) -> Tensor:
        """The part of them that entered within the window."""
        shares = self.shares(flows, set_points)
        return torch.einsum("st,tem,tm->esm", self._delays(), shares, flows).flatten()

    def about(self, flows: Tensor, set_points: Mapping[str, Tensor]) -> Routing:
        """Linearised at `flows`, (steps, materials), and differentiable in the set-points."""
        delays, shares = self._delays(), self.shares(flows, set_points)
        chances = self._delayed(shares.diag_embed())
        slopes = self._delayed(self._slopes(flows, set_points)) if self.machine else 0 * chances
        # Each object takes one exit in one step, so the noise is multinomial and conserves mass.
        lumps = lumpiness(flows, self.materials, self.window.seconds).flatten()
        noise = (chances @ lumps).diag() - (chances * lumps) @ chances.T
        # What entered before the window began is known only roughly.
        early = (1 - delays.sum(1))[:, None] * shares[0][:, None] * flows[0]
        early_variance = early.square() + lumpiness(early, self.materials, self.window.seconds)
        noise = noise + (early_variance * (delays.sum(1) < 1)[:, None]).flatten().diag()
        rest = Gaussian(early.flatten() - slopes @ flows.flatten(), noise)
        bias = torch.einsum(
            "st,tefm,mn->esmfn", delays, by_offsets(shares, flows), identity(flows.shape[1])
        )
        return Routing(chances + slopes, bias.reshape(len(noise), -1), rest, shares.detach())

    def _slopes(self, flows: Tensor, set_points: Mapping[str, Tensor]) -> Tensor:
        """(steps, exits, materials, materials): how the exits move because the shares do."""
        count = self.offsets.numel()  # a copy of the window for each output
        copies = flows.repeat(count, 1).requires_grad_()
        shares = self.shares(copies, {key: u.repeat(count) for key, u in set_points.items()})
        own = shares.reshape(count, len(flows), count).diagonal(0, 0, 2).sum() + 0 * copies.sum()
        (slopes,) = torch.autograd.grad(own, copies, create_graph=True)
        slopes = slopes.view(*self.offsets.shape, *flows.shape).permute(2, 0, 1, 3)
        return slopes * flows[:, None, :, None]

    def _delayed(self, blocks: Tensor) -> Tensor:
        matrix = torch.einsum("st,temn->esmtn", self._delays(), blocks)
        return matrix.flatten(0, 2).flatten(1)

    def _delays(self) -> Tensor:
        """[s, t]: the share of what enters in step t that leaves in step s."""
        steps = tensor(range(self.window.steps))
        return (1 - (steps[:, None] - steps - self.delay / self.window.seconds).abs()).clamp(min=0)


def by_offsets(shares: Tensor, flows: Tensor) -> Tensor:
    """(steps, exits, exits, materials): how each exit moves with each exit's log-odds."""
    same = identity(shares.shape[1])[..., None]
    return (shares * flows[:, None])[:, :, None] * (same - shares[:, None])

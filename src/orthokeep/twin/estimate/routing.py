"""A node's model as a linear Gaussian map from its inlet to its exits, over the whole window.

Flows are flat vectors, in the order (step, material), and the exits follow one another.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.gaussians import Gaussian, identity, tensor, zeros
from orthokeep.twin.machines import Machine
from orthokeep.twin.materials import lumpiness

_TINY = 1e-12
_NUDGE = 1e-4  # kg/s
_UNEVENNESS = 0.7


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
    at: Horizon
    offsets: Callable[[Mapping[str, Tensor]], Tensor]  # by which its log-odds are found to be off

    def without_offsets(self) -> "Router":
        return replace(self, offsets=lambda _: zeros(1))

    def own_shares(self, flows: Tensor, set_points: Mapping[str, Tensor]) -> Tensor:
        """(rows, exits, materials), without the offsets."""
        if self.machine is None:
            return zeros(len(flows), 1, len(self.at.materials)) + 1
        return self.machine(flows, set_points, self.at.materials).clamp(min=_TINY)

    def shares(self, flows: Tensor, set_points: Mapping[str, Tensor]) -> Tensor:
        shares = self.own_shares(flows, set_points)
        return (shares.log() + self.offsets(set_points)).softmax(1) if self.machine else shares

    def steady(self, flows: Tensor, set_points: Mapping[str, Tensor]) -> Tensor:
        """(exits, rows, materials): what leaves in the long run."""
        return (self.shares(flows, set_points) * flows[:, None]).transpose(0, 1)

    def about(self, set_points: Mapping[str, Tensor]) -> Routing:
        """Linearised at the expected flows."""
        flows, materials, seconds = self.at.flows, self.at.materials, self.at.window.seconds
        delays, shares = self._delays(), self.shares(flows, set_points)
        chances = self._delayed(shares.diag_embed())
        slopes = self._delayed(self._slopes(shares, set_points)) if self.machine else 0 * chances
        # Each object takes one exit in one step, so the noise is multinomial and conserves mass.
        lumps = lumpiness(flows, materials, seconds).flatten()
        noise = (chances @ lumps).diag() - (chances * lumps) @ chances.T
        # What entered before the window began is known only roughly.
        before = (1 - delays.sum(1))[:, None] * shares[0][:, None]
        early_variance = (before * self.at.peak).square()
        early_variance += lumpiness(before * flows[0], materials, seconds)
        noise += (early_variance * (delays.sum(1) < 1 - 1e-9)[:, None]).flatten().diag()
        noise += (mistimed := self._mistimed(shares)) @ mistimed.T
        rest = Gaussian((before * flows[0]).flatten() - slopes @ flows.flatten(), noise)
        bias = torch.einsum("st,tefm->esfm", delays, by_offsets(shares, flows)).diag_embed(0, 2, 4)
        return Routing(chances + slopes, bias.reshape(len(noise), -1), rest, shares)

    def _mistimed(self, shares: Tensor) -> Tensor:
        """A delay that is no whole number of steps parts a step's flow as if it were even.

        Where the flow changes, as at a stop, more or less of it leaves in the earlier step.
        Returns (all exits, steps): a standard deviation of that, for each step.
        """
        flows, (whole, part) = self.at.flows, divmod(self.delay / self.at.window.seconds, 1)
        padded = torch.cat([flows[:1], flows, flows[-1:]]).sum(1)
        if not part:
            return zeros(shares.numel(), 0)
        change = (padded[2:] - padded[:-2]).abs() * part * (1 - part) * _UNEVENNESS
        composition = self.at.peak / (self.at.peak.sum() + _TINY)
        later = (steps := tensor(range(len(flows))))[:, None] - steps - whole
        ways = (later == 0).double() - (later == 1).double()
        return torch.einsum("st,tem->esmt", ways * change, shares * composition).flatten(0, 2)

    def _slopes(self, shares: Tensor, set_points: Mapping[str, Tensor]) -> Tensor:
        """(steps, exits, materials, materials): how the exits move because the shares do."""
        flows, count = self.at.flows, len(self.at.materials)
        nudged = (flows + _NUDGE * identity(count)[:, None]).flatten(0, 1)
        moved = self.shares(nudged, {key: u.repeat(count) for key, u in set_points.items()})
        slopes = (moved.view(count, *shares.shape) - shares) / _NUDGE
        return slopes.permute(1, 2, 3, 0) * flows[:, None, :, None]

    def _delayed(self, blocks: Tensor) -> Tensor:
        matrix = torch.einsum("st,temn->esmtn", self._delays(), blocks)
        return matrix.flatten(0, 2).flatten(1)

    def _delays(self) -> Tensor:
        """[s, t]: the share of what enters in step t that leaves in step s."""
        steps = tensor(range(self.at.window.steps))
        return (1 - (steps[:, None] - steps - self.delay / self.at.window.seconds).abs()).clamp(
            min=0
        )


def by_offsets(shares: Tensor, flows: Tensor) -> Tensor:
    """(steps, exits, exits, materials): how each exit moves with each exit's log-odds."""
    same = identity(shares.shape[1])[..., None]
    return (shares * flows[:, None])[:, :, None] * (same - shares[:, None])

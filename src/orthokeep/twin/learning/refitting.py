"""Fitting a machine's model to residuals, under a memory of the ranges that they do not cover.

The memory needs no log. It is made of the model's own outputs at made-up operating points.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from orthokeep.core.protect import protect
from orthokeep.core.remember import remember
from orthokeep.plant.description import SetPoint
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import Array, Record

_POINTS = 200
_NEAR = 0.15  # of a set-point's range: so far around the residuals, the model is free to change
_LOADS = 2.0  # times more and less than the flows that were seen
_ROUNDS, _STEPS = 12, 25  # the memory holds to first order, so each round makes it again
_RATE, _DAMPING = 0.01, 1e-4
_HELD_OUT_ONE_IN = 4


class Residual(Record):
    """Of one step: what went in, and what the exits say came out, as a likelihood."""

    flows: Array
    set_points: dict[str, float]
    information: Array
    precision: Array


class Inputs(NamedTuple):
    flows: Tensor
    set_points: dict[str, Tensor]


@torch.enable_grad()
def refitted(
    base: nn.Module,
    residuals: Sequence[Residual],
    bounds: Mapping[str, SetPoint],
    materials: Sequence[Properties],
) -> nn.Module:
    """A copy, as it was in the round in which it best fitted the residuals that are held out."""
    model = deepcopy(base).requires_grad_()
    seen = Inputs(
        torch.stack([one.flows for one in residuals]),
        {key: tensor([one.set_points[key] for one in residuals]) for key in bounds},
    )
    information = torch.stack([one.information for one in residuals])
    precision = torch.stack([one.precision for one in residuals])
    held = torch.arange(len(residuals)) % _HELD_OUT_ONE_IN == 0

    def misfits() -> Tensor:
        exits = (model(*seen, materials) * seen.flows[:, None]).flatten(1)
        return (exits * ((precision @ exits[..., None])[..., 0] / 2 - information)).sum(1)

    def one_share(model: nn.Module, batch: tuple[Inputs, Tensor]) -> Tensor:
        return (model(*batch[0], materials) * batch[1]).sum((1, 2))

    elsewhere = _elsewhere(seen, bounds, information.shape[1])
    best, least = deepcopy(model), misfits()[held].sum().item()
    for _ in range(_ROUNDS):
        optimizer = torch.optim.SGD(model.parameters(), _RATE, momentum=0.9)
        if elsewhere:
            memory = remember(model, [elsewhere], one_share, method="neig", damping=_DAMPING)
            protect(optimizer, model, memory)
        for _ in range(_STEPS):
            optimizer.zero_grad()
            misfits()[~held].mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if (now := misfits()[held].sum().item()) < least:
            best, least = deepcopy(model), now
    return best.requires_grad_(False)


def _elsewhere(
    seen: Inputs, bounds: Mapping[str, SetPoint], outputs: int
) -> tuple[Inputs, Tensor] | None:
    """Operating points away from those `seen`, each with a mask that picks one of the shares."""
    count = seen.flows.shape[1]
    rows = _POINTS * count
    draws = torch.quasirandom.SobolEngine(len(bounds) + count, True, 0).draw(rows).double()
    flows = seen.flows.mean(0) * _LOADS ** (2 * draws[:, len(bounds) :] - 1)
    points, near = {}, torch.ones(rows, len(seen.flows), dtype=torch.bool)
    for (key, point), draw in zip(bounds.items(), draws.T, strict=False):
        points[key] = point.min + draw * (point.max - point.min)
        near &= (points[key][:, None] - seen.set_points[key]).abs() <= _NEAR * (
            point.max - point.min
        )
    if not (far := ~near.any(1)).any():
        return None
    masks = torch.eye(outputs)[torch.arange(rows) % outputs].view(rows, -1, count)
    return Inputs(flows[far], {key: own[far] for key, own in points.items()}), masks[far]

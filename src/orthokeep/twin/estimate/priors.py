"""What a node believes before any reading: a feed's flows, and how far off a model may be."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from orthokeep.twin.estimate.routing import lumpiness
from orthokeep.twin.gaussians import Gaussian, identity, tensor
from orthokeep.twin.materials import Properties
from orthokeep.twin.topology import Window

LEVEL_SECONDS, OFFSET_SECONDS = 2000, 20_000  # over which each is forgotten
_OBJECTS_A_SECOND = 3.0  # of a material, where no flow is expected
_WANDER, _WANDER_SECONDS = 0.2, 30  # of a flow about its level
_OFFSET, _OFFSET_IF_UNKNOWN = 0.15, 1.5  # deviations of a model's log-odds


def level_prior(expected: Mapping[str, float], materials: Sequence[Properties]) -> Gaussian:
    """A material that nobody announced starts at none."""
    usual = [one.mass * _OBJECTS_A_SECOND for one in materials]
    guesses = tensor([expected.get(m.name, u if m.size else 0) for m, u in zip(materials, usual)])  # noqa: B905
    return Gaussian(guesses, guesses.where(guesses > 0, tensor(usual)).square().diag())


def offset_prior(exits: int, materials: Sequence[Properties]) -> Gaussian:
    """An outlet has no exits, and keeps the offsets of one, which nothing reads."""
    each = [_OFFSET if one.size else _OFFSET_IF_UNKNOWN for one in materials]
    deviations = tensor(each * max(exits, 1))
    return Gaussian(0 * deviations, deviations.square().diag())


def over_steps(window: Window, materials: int) -> Tensor:
    """The matrix that repeats a level in every step."""
    return identity(materials).repeat(window.steps, 1)


def about_level(level: Tensor, window: Window, materials: Sequence[Properties]) -> Gaussian:
    """A feed's flows, less its level: they wander, and they come in single objects."""
    level, times = level.clamp(min=0), window.seconds * tensor(range(window.steps))
    likeness = (-(times[:, None] - times).abs() / _WANDER_SECONDS).exp()
    lumps = lumpiness(level, materials, window.seconds).repeat(window.steps)
    covariance = torch.kron(likeness, (_WANDER * level).square().diag()) + lumps.diag()
    return Gaussian(0 * lumps, covariance)


def span_variance(flows: Tensor, materials: Sequence[Properties], seconds: float) -> Tensor:
    """How far a feed's mean flows over a span lie from its level."""
    flows = flows.clamp(min=0)
    wander = (_WANDER * flows).square() * min(2 * _WANDER_SECONDS / seconds, 1)
    return wander + lumpiness(flows, materials, seconds)

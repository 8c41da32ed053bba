"""The flows that a hand-sorted sample points to, as they pass upstream from node to node.

A sample's loss is ½(estimated − weighed)²/σ² in each material's mean flow over its span. With its
curvature, such a gradient gives back the flow that it points to, and how sure that is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.twin.estimate.history import Step
from orthokeep.twin.estimate.routing import by_offsets
from orthokeep.twin.gaussians import Gaussian, Likelihood, identity, tensor
from orthokeep.twin.materials import Properties, lumpiness
from orthokeep.twin.messages import Gradient, Sample

_FINEST_MASS = 0.002  # kg, that a balance tells
_BELIEVABLE = 1.5  # times more or less than the estimate, beyond four deviations


class Target(NamedTuple):
    """Flows by material. A precision of zero says nothing."""

    flows: Tensor
    precision: Tensor

    @classmethod
    def of(cls, gradient: Gradient, estimate: Tensor) -> "Target":
        slope, curvature = gradient.slope[0], gradient.curvature[0]
        return cls(estimate - slope / curvature.clamp(min=1e-12), curvature)

    def gradient(self, source: str, start: float, end: float, estimate: Tensor) -> Gradient:
        slope, curvature = self.precision * (estimate - self.flows), self.precision
        return Gradient(
            source=source, start=start, end=end, slope=slope[None], curvature=curvature[None]
        )

    def blurred(self, variance: Tensor) -> "Target":
        return Target(self.flows, self.precision / (1 + self.precision * variance))

    def likelihood(self, rows: Tensor, estimate: Tensor) -> Likelihood:
        """Of a change z, where the flows are the estimate plus rows · z."""
        own = Likelihood(self.precision * (self.flows - estimate), self.precision.diag())
        return own.through(rows)


def weighed(sample: Sample, materials: Sequence[str], noise: float) -> Target:
    seconds = sample.end - sample.start
    masses = tensor([sample.masses.get(name, 0) for name in materials])
    listed = tensor([name in sample.masses for name in materials])
    return Target(masses / seconds, listed * (seconds / (noise * masses + _FINEST_MASS)) ** 2)


def objection(sample: Sample, estimate: Step, materials: Sequence[str]) -> str | None:
    """Why a sample cannot be right. The scales know the total, whatever it is made of."""
    seconds = sample.end - sample.start
    mass, expected = sum(sample.masses.values()), float(estimate.inlet.sum()) * seconds
    doubt = 4 * float(estimate.deviation.norm()) * math.sqrt(seconds * min(seconds, 15))
    whole = sample.masses.keys() >= set(materials)
    if mass > _BELIEVABLE * expected + doubt or (whole and _BELIEVABLE * mass + doubt < expected):
        return f"it weighs {mass:.3g} kg, and about {max(expected, 0):.3g} kg passed"
    return None


def upstream(
    target: Target,
    estimate: Step,
    exit: int,
    offsets: Gaussian,
    materials: Sequence[Properties],
    seconds: float,
) -> Target:
    """What a target for an exit says of the inlet, given how far off the model may be."""
    share, count = estimate.shares[exit], len(materials)
    inlet = (target.flows / share.clamp(min=1e-3)).clamp(min=0)
    target = target.blurred(share * (1 - share) * lumpiness(inlet, materials, seconds))
    slopes = by_offsets(estimate.shares[None], inlet[None])[0, exit]
    rows = torch.einsum("fm,mn->mfn", slopes, identity(count)).flatten(1)
    unsure = target.blurred(offsets.through(rows).covariance.diag())
    return Target(inlet, unsure.precision * share.square())

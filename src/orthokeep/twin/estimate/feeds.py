"""A feed: the level of each material, the flows' wander about it, and stops."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from orthokeep.plant.description import Feed
from orthokeep.twin.estimate.hand_samples import Finding
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.estimate.parameters import Parameters, ParametersState
from orthokeep.twin.estimate.spreads import Spread
from orthokeep.twin.gaussians import Gaussian, Likelihood, drifted, identity, tensor, zeros
from orthokeep.twin.materials import Properties, lumpiness

_LEVEL_SECONDS = 2000  # over which a level is forgotten
_OBJECTS_A_SECOND = 3.0  # of a material, where no flow is expected
_WANDER_SECONDS = 30
_WANDER, _LEAST_WANDER = {"total": 0.1, "materials": 0.2}, {"total": 0.03, "materials": 0.1}
_UNUSUAL = 3.5  # standard deviations
_NOTHING, _NOTHING_DEVIATIONS, _MEASURED = 0.03, 2.5, 0.15  # the first and last of the level
_RUNNING = 0.5  # of the level
_UNSETTLED, _STILL = 0.5, 0.002  # deviations, as shares of the level


def usual_flows(expected: Mapping[str, float], materials: Sequence[Properties]) -> Tensor:
    return tensor([expected.get(one.name) or one.mass * _OBJECTS_A_SECOND for one in materials])


class FeedLevels(Parameters):
    """Each period's evidence moves the levels, and the calibration corrects their composition."""

    def __init__(self, state: ParametersState, feed: Feed) -> None:
        super().__init__(state)
        self._feed = feed
        self.stopped = False  # in the final step

    def prior(self, materials: Sequence[Properties]) -> Gaussian:
        """A material that nobody announced starts at none."""
        usual = usual_flows(self._feed.expected, materials)
        present = [one.declared and self._feed.expected.get(one.name) != 0 for one in materials]
        return Gaussian(usual * tensor(present), usual.square().diag())

    @property
    def levels(self) -> Tensor:
        return self.estimate.mean.clamp(min=0)

    @property
    def idle(self) -> bool:
        return self._state.idle

    def forget(self, seconds: int, materials: Sequence[Properties]) -> None:
        """The composition returns to the expected one. The total stays as it was measured."""
        if self.idle:
            return
        prior = self.prior(materials)
        if self._state.has_run and prior.mean.sum() > 0 and self.levels.sum() > 0:
            prior = prior.through(identity(len(materials)) * self.levels.sum() / prior.mean.sum())
        self._keep(drifted(self.estimate, prior, math.exp(-seconds / _LEVEL_SECONDS)))

    def flows(self, evidence: Likelihood, at: Horizon) -> Gaussian:
        """What the levels say of the flows in the window.

        Wander cannot explain a stop or a start. In the steps where the `evidence` shows one, the
        total is left to the readings, and where it shows nothing passing, the flows are zero.
        """
        activity, idle, unsettled = self._regimes(evidence, at)
        scale = torch.kron(activity.diag(), identity(len(at.materials)))
        flows = self.estimate.through(_over_steps(at)).plus(self._wander(at)).through(scale)
        lumps = lumpiness(activity[:, None] * self.levels, at.materials, at.window.seconds)
        free = _UNSETTLED * unsettled.double() + _STILL * idle.double()
        extra = torch.kron(free.square().diag(), self.levels.outer(self.levels))
        extra += (lumps * (1 - 0.99 * idle.double()[:, None])).flatten().diag()
        return Gaussian(flows.mean, flows.covariance + extra)

    def follow(self, evidence: Likelihood, at: Horizon) -> None:
        """Take in a period's evidence about the flows in the window."""
        state, weight = self._state, at.window.reading_weight
        _, idle, unsettled = self._regimes(evidence, at)
        state.idle, self.stopped = bool(idle.any()), bool(idle[at.window.lag])
        if state.idle or not evidence.precision.any():
            return
        noise = self._wander(at)
        lumps = lumpiness(self.levels, at.materials, at.window.seconds).repeat(at.window.steps)
        noise = Gaussian(noise.mean, noise.covariance + lumps.diag())
        if at.warmed_up and not unsettled.any():
            self._estimate_wander(evidence, noise, at)
        level = self.estimate.given(
            evidence.against(noise).through(_over_steps(at)).weighted(weight)
        )
        self._keep(Gaussian(level.mean.clamp(min=0), level.covariance))
        state.has_run |= at.warmed_up

    def follow_sample(self, finding: Finding, at: Horizon) -> None:
        """Take in the mean flows that a sample points to, unless the feed had stopped by then."""
        if finding.estimate.sum() < _RUNNING * self.levels.sum():
            return
        target, seconds = finding.target, finding.end - finding.start
        flows, (mean, covariance) = target.flows.clamp(min=0), self.estimate
        wander = sum(self._deviation(key) ** 2 for key in _WANDER) * flows.square()
        doubt = wander * min(2 * _WANDER_SECONDS / seconds, 1) + lumpiness(
            flows, at.materials, seconds
        )
        evidence = target.blurred(doubt).likelihood(identity(len(doubt)), mean)
        change, covariance = Gaussian(0 * mean, covariance).given(evidence)
        self._keep(Gaussian(mean + change, covariance))

    def _calibrate(self, found: Gaussian) -> None:
        total, doubt = self.levels.sum(), self.estimate.covariance.sum()
        covariance = total**2 * found.covariance + doubt * found.mean.outer(found.mean)
        self._keep(Gaussian(total * found.mean, covariance))

    def _deviation(self, key: str) -> float:
        spread = self._state.wander.setdefault(key, Spread())
        return getattr(self._feed.wander, key) or spread.deviation(_WANDER[key], _LEAST_WANDER[key])

    def _shapes(self, at: Horizon) -> dict[str, Tensor]:
        """The covariance of each kind of wander, at a deviation of 1."""
        times, levels = at.window.seconds * tensor(range(at.window.steps)), self.levels
        likeness = (-(times[:, None] - times).abs() / _WANDER_SECONDS).exp()
        between = {"total": levels.outer(levels), "materials": levels.square().diag()}
        return {key: torch.kron(likeness, one) for key, one in between.items()}

    def _wander(self, at: Horizon) -> Gaussian:
        parts = [self._deviation(key) ** 2 * one for key, one in self._shapes(at).items()]
        return Gaussian(zeros(at.flows.numel()), torch.stack(parts).sum(0))

    def _estimate_wander(self, evidence: Likelihood, noise: Gaussian, at: Horizon) -> None:
        """A step of Fisher scoring, for each variance."""
        slope, curvature = evidence.against(self.estimate.through(_over_steps(at)).plus(noise))
        for key, shape in self._shapes(at).items():
            product = curvature @ shape
            if (information := float((product * product.T).sum())) > 0:
                change = float(slope @ shape @ slope - product.trace()) / information
                precision = information / 2 * at.window.reading_weight
                variance = self._deviation(key) ** 2 + change
                self._state.wander[key].add(variance, precision, at.window.seconds)

    def _regimes(self, evidence: Likelihood, at: Horizon) -> tuple[Tensor, Tensor, Tensor]:
        """For each step: the flow as a share of the level, if it is idle, and if it is changing."""
        steps, levels = at.window.steps, self.levels
        along = torch.kron(identity(steps), levels[:, None])
        lumps = lumpiness(levels, at.materials, at.window.seconds).sum() / (
            levels.sum() ** 2 + 1e-12
        )
        about = self.estimate.through(_over_steps(at)).covariance + self._wander(at).covariance
        free = Gaussian(levels.repeat(steps), about + along @ along.T)
        totals = torch.kron(identity(steps), zeros(1, len(levels)) + 1 / (levels.sum() + 1e-12))
        lumpy = lumpiness(levels, at.materials, at.window.seconds).repeat(steps).diag()
        share, covariance = (
            Gaussian(free.mean, free.covariance + lumpy).given(evidence).through(totals)
        )
        doubt = covariance.diag().clamp(min=0).sqrt()
        usual = ((totals @ about @ totals.T).diag() + lumps + doubt.square()).sqrt()
        floor = _NOTHING * self._state.has_run
        nothing = (share < (_NOTHING_DEVIATIONS * doubt).clamp(min=floor)) & (
            share < 1 - _MEASURED * 3
        )
        idle = nothing & _beside(nothing) & (doubt < _MEASURED * 2)
        unusual = ((share - 1).abs() > _UNUSUAL * usual) | idle
        unsettled = (unusual | _beside(unusual)) & ~(idle & ~_beside(~idle))
        return (share.clamp(min=0) * ~idle).where(unusual, 1), idle, unsettled


def _beside(marked: Tensor) -> Tensor:
    """Whether a step's neighbour is marked."""
    none = marked[:1] & False
    return torch.cat([none, marked[:-1]]) | torch.cat([marked[1:], none])


def _over_steps(at: Horizon) -> Tensor:
    """The matrix that repeats a level in every step."""
    return identity(len(at.materials)).repeat(at.window.steps, 1)

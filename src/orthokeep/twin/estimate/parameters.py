"""The slow parameters that outlast the window: a feed's levels, or the errors of a model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor

from orthokeep.plant import description
from orthokeep.twin.estimate import priors
from orthokeep.twin.estimate.aligning import with_one_more
from orthokeep.twin.estimate.fusion import moved
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.estimate.targets import Target
from orthokeep.twin.gaussians import Gaussian, Likelihood, drifted, identity
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import Array, Record


class ParametersState(Record):
    slow_mean: Array  # by material for a feed; by exit and then by material for a model
    slow_covariance: Array


class Parameters(ABC):
    """A Gaussian estimate that returns to its prior when no evidence comes."""

    lasts: float  # the seconds over which it is forgotten

    def __init__(self, state: ParametersState) -> None:
        self._state = state

    @abstractmethod
    def prior(self, materials: Sequence[Properties]) -> Gaussian: ...

    @property
    def estimate(self) -> Gaussian:
        return Gaussian(self._state.slow_mean, self._state.slow_covariance)

    def forget(self, seconds: int, materials: Sequence[Properties]) -> None:
        self._keep(drifted(self.estimate, self.prior(materials), math.exp(-seconds / self.lasts)))

    def add_material(self, materials: Sequence[Properties]) -> None:
        """The last of the `materials` is new."""
        self._keep(with_one_more(self.estimate, self.prior(materials), len(materials)))

    def correct(self, evidence: Likelihood) -> None:
        """The evidence is about how far the parameters are from their present estimate."""
        self._keep(moved(self.estimate, evidence))

    def _keep(self, estimate: Gaussian) -> None:
        if all(part.isfinite().all() for part in estimate):
            self._state.slow_mean, self._state.slow_covariance = (p.detach() for p in estimate)


class ModelOffsets(Parameters):
    """What a node has found that its model's log-odds are off by."""

    lasts = priors.OFFSET_SECONDS

    def __init__(self, state: ParametersState, exits: int) -> None:
        super().__init__(state)
        self._exits = exits

    def prior(self, materials: Sequence[Properties]) -> Gaussian:
        return priors.offset_prior(self._exits, materials)


class FeedLevels(Parameters):
    """The mean flow of each material, about which a feed wanders."""

    lasts = priors.LEVEL_SECONDS

    def __init__(self, state: ParametersState, expected: Mapping[str, float]) -> None:
        super().__init__(state)
        self._expected = expected

    def prior(self, materials: Sequence[Properties]) -> Gaussian:
        return priors.level_prior(self._expected, materials)

    def flows(self, at: Horizon) -> Gaussian:
        """What the levels alone say of the flows in the window."""
        return self.estimate.through(_over_steps(at)).plus(self._wander(at))

    def follow(self, evidence: Likelihood, at: Horizon) -> None:
        """Take in a period's evidence about the flows in the window."""
        evidence = evidence.against(self._wander(at)).through(_over_steps(at))
        level = self.estimate.given(evidence.weighted(at.window.reading_weight))
        self._keep(Gaussian(level.mean.clamp(min=0), level.covariance))

    def follow_sample(self, target: Target, seconds: float, at: Horizon) -> None:
        """Take in the mean flows that a sample points to, over a span of so many `seconds`."""
        doubt = priors.span_variance(target.flows, at.materials, seconds)
        self.correct(target.blurred(doubt).likelihood(identity(len(doubt)), self.estimate.mean))

    def _wander(self, at: Horizon) -> Gaussian:
        return priors.about_level(self.estimate.mean, at.window, at.materials)


def parameters_of(node: description.Node, state: ParametersState) -> Parameters:
    if isinstance(node, description.Feed):
        return FeedLevels(state, node.expected)
    return ModelOffsets(state, len(node.routes()))


def first_parameters(node: description.Node, materials: Sequence[Properties]) -> ParametersState:
    """The state before any reading."""
    if isinstance(node, description.Feed):
        mean, covariance = priors.level_prior(node.expected, materials)
    else:
        mean, covariance = priors.offset_prior(len(node.routes()), materials)
    return ParametersState(slow_mean=mean, slow_covariance=covariance)


def _over_steps(at: Horizon) -> Tensor:
    return priors.over_steps(at.window, len(at.materials))

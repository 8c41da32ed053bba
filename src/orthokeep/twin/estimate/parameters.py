"""The slow parameters that outlast the window: a feed's levels, or the errors of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from orthokeep.twin.estimate.aligning import matching, with_one_more
from orthokeep.twin.estimate.spreads import Spread
from orthokeep.twin.gaussians import Gaussian, identity
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import Array, Calibration, Record


class ParametersState(Record):
    slow_mean: Array  # in the order (anything, material)
    slow_covariance: Array
    wander: dict[str, Spread] = {}  # of a feed, as are the next two
    has_run: bool = False
    idle: bool = False


class Parameters(ABC):
    def __init__(self, state: ParametersState) -> None:
        self._state = state

    @abstractmethod
    def prior(self, materials: Sequence[Properties]) -> Gaussian: ...

    @abstractmethod
    def _calibrate(self, found: Gaussian) -> None: ...

    @property
    def estimate(self) -> Gaussian:
        mean = self._state.slow_mean  # In JSON, an empty matrix has no second axis.
        return Gaussian(mean, self._state.slow_covariance.view(len(mean), len(mean)))

    def add_material(self, materials: Sequence[Properties]) -> None:
        """The last of the `materials` is new."""
        self._keep(with_one_more(self.estimate, self.prior(materials), len(materials)))

    def take(self, found: Calibration, names: Sequence[str]) -> None:
        """Unless it is for other materials, as it may be just after one was added."""
        size, mean, covariance = len(self.estimate.mean), found.mean, found.covariance
        if mean is None or covariance is None or sorted(found.materials) != sorted(names):
            return
        if (*mean.shape, *covariance.shape) == (size,) * 3:
            order = torch.kron(identity(size // len(names)), matching(names, found.materials))
            self._calibrate(Gaussian(mean, covariance).through(order))

    def _keep(self, estimate: Gaussian) -> None:
        if all(part.isfinite().all() for part in estimate):
            self._state.slow_mean, self._state.slow_covariance = estimate

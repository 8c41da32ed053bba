"""One step for each image, in a direction that the memory allows.

There is no learning rate, because the step is sized in the network's outputs instead of
its weights. With g the gradient in the weights and δ the gradient in the outputs, a step of −η·Pg
lowers the loss by η·gᵀPg. Setting

    η = rate · ‖δ‖² / gᵀPg

makes that what gradient descent on the outputs themselves would give. The outputs are logits and
log distances, whose scale is the same for every backbone, method and data set.

Of another family's loss L, neither the outputs nor the scale are known. Its step is Polyak's,
η = share · L / gᵀPg, which would take that share off the loss if it were linear.

Such steps are large and noisy, so the result is a running average of about their last tenth.
"""

from collections.abc import Callable
from typing import Any

from orthokeep.vision.families.base import BaseAdapter, Projection, Slope
from orthokeep.vision.models.model import Rates

_AVERAGING = 10


class Stepper:
    """Changes `adapter` in place, one image at a time."""

    def __init__(self, adapter: BaseAdapter, project: Projection) -> None:
        self.adapter, self.project = adapter, project
        self.moving = self._moving_copy()  # takes the steps, of which `adapter` is the average
        self.steps = 0

    def step(self, loss_of: Callable[[Any], Any]) -> bool:
        """Returns false, and changes nothing, if the loss is not finite."""
        if not (slopes := self._slopes(loss_of(self.moving))):
            return slopes is not None
        weights, self.steps = self.moving.learning_weights(), self.steps + 1
        for gradients, fall in slopes:
            allowed, size = self.project(gradients), 1.0
            if fall is not None:
                slope = float(sum((gradients[name] * allowed[name]).sum() for name in gradients))
                size = fall / slope if slope > 0 else 0
            for name, part in allowed.items() if size else ():
                weights[name] -= size * part
        if self.moving is not self.adapter:
            for name, average in self.adapter.learning_weights().items():
                average += min(_AVERAGING / self.steps, 1) * (weights[name] - average)
        return True

    def _moving_copy(self) -> BaseAdapter:
        return self.adapter.copy()

    def _slopes(self, loss: Any) -> list[Slope] | None:
        return self.moving.slopes(loss)


class FixedRateStepper(Stepper):
    """Plain steps with no averaging, for a model in which `compare` has stored tuned rates."""

    def __init__(self, adapter: BaseAdapter, project: Projection, rates: Rates) -> None:
        super().__init__(adapter, project)
        self.rates = rates.locating, rates.naming

    def _moving_copy(self) -> BaseAdapter:
        return self.adapter

    def _slopes(self, loss: Any) -> list[Slope] | None:
        return self.moving.in_torch().slopes(loss, self.rates)

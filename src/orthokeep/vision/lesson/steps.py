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

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from orthokeep.vision.families.adapter import Adapter, learning_parameters
from orthokeep.vision.families.types import Loss, Term
from orthokeep.vision.models.model import Rates

Gradients = dict[str, Tensor]
Projection = Callable[[Gradients], Gradients]

_OUTPUT_RATES = (0.1, 4.0)  # for localisation and for classification
_LOSS_SHARES = (0.05, 1.0)
_AVERAGING = 10


class Stepper:
    """Changes `adapter` in place, one image at a time."""

    def __init__(self, adapter: Adapter, project: Projection) -> None:
        self.adapter, self.project = adapter, project
        self.moving = self._moving_copy()  # takes the steps, of which `adapter` is the average
        self.steps = 0

    def step(self, loss_of: Callable[[Any], Loss]) -> bool:
        """Returns false, and changes nothing, if the loss is not finite."""
        if not any(loss := loss_of(self.moving)):
            return True
        if not loss.mean().isfinite():
            return False
        parameters = learning_parameters(self.moving)
        moves = list(self._moves(loss, parameters))
        self.steps += 1
        with torch.no_grad():
            for direction, size in moves:
                for name, part in direction.items():
                    parameters[name].sub_(part, alpha=size)
            if self.moving is not self.adapter:
                for name, average in learning_parameters(self.adapter).items():
                    average.lerp_(parameters[name], min(_AVERAGING / self.steps, 1))
        return True

    def _moving_copy(self) -> Adapter:
        return self.adapter.copy()

    def _moves(self, loss: Loss, parameters: Gradients) -> Iterator[tuple[Gradients, float]]:
        for term, rate, share in zip(loss, _OUTPUT_RATES, _LOSS_SHARES, strict=True):
            if term is None:
                continue
            gradients = _gradients(term.total, parameters)
            allowed = self.project(gradients)
            slope = float(sum((gradients[name] * allowed[name]).sum() for name in gradients))
            if slope > 0:
                yield allowed, _wanted_fall(term, rate, share) / slope


class FixedRateStepper(Stepper):
    """Plain steps with no averaging, for a model in which `compare` has stored tuned rates."""

    def __init__(self, adapter: Adapter, project: Projection, rates: Rates) -> None:
        super().__init__(adapter, project)
        self.rates = rates.locating, rates.naming

    def _moving_copy(self) -> Adapter:
        return self.adapter

    def _moves(self, loss: Loss, parameters: Gradients) -> Iterator[tuple[Gradients, float]]:
        terms = [rate * term.mean() for term, rate in zip(loss, self.rates, strict=True) if term]
        yield self.project(_gradients(torch.stack(terms).sum(), parameters)), 1.0


def _wanted_fall(term: Term, rate: float, share: float) -> float:
    if term.outputs is None:
        return share * term.total.item()
    (delta,) = torch.autograd.grad(term.total, term.outputs, retain_graph=True)
    return rate * float(delta.square().sum())


def _gradients(loss: Tensor, parameters: dict[str, Tensor]) -> Gradients:
    found = torch.autograd.grad(loss, [*parameters.values()], retain_graph=True, allow_unused=True)
    return {name: g for name, g in zip(parameters, found, strict=True) if g is not None}

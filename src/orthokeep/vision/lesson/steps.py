"""One step for each image, in a direction that the memory allows.

By default there is no learning rate, because the step is sized in the network's outputs instead of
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
from pydantic import BaseModel, NonNegativeFloat
from torch import Tensor

from orthokeep.vision.families.adapter import Adapter, Loss, Term

Gradients = dict[str, Tensor]
Projection = Callable[[Gradients], Gradients]

_OUTPUT_RATES = (0.1, 4.0)  # for locating and for naming
_LOSS_SHARES = (0.05, 1.0)
_AVERAGING = 10


class Rates(BaseModel, frozen=True):
    """Fixed learning rates, as the paper has them, for the two terms of the loss."""

    locating: NonNegativeFloat
    naming: NonNegativeFloat


def learning_parameters(detector: Adapter) -> dict[str, Tensor]:
    return {name: p for name, p in detector.model.named_parameters() if p.requires_grad}


class Pupil:
    """Changes `detector` in place, one image at a time."""

    def __init__(self, detector: Adapter, project: Projection, rates: Rates | None) -> None:
        self.detector, self.project, self.rates = detector, project, rates
        self.scout = detector if rates else detector.copy()  # takes the steps
        self.steps = 0

    def step(self, loss_of: Callable[[Any], Loss]) -> bool:
        """Returns false, and changes nothing, if the loss is not finite."""
        loss, parameters = loss_of(self.scout), learning_parameters(self.scout)
        if not any(loss):
            return True
        if not loss.mean().isfinite():
            return False
        moves = list(self._moves(loss, parameters))
        self.steps += 1
        with torch.no_grad():
            for direction, size in moves:
                for name, part in direction.items():
                    parameters[name].sub_(part, alpha=size)
            if self.scout is not self.detector:
                for name, average in learning_parameters(self.detector).items():
                    average.lerp_(parameters[name], min(_AVERAGING / self.steps, 1))
        return True

    def _moves(
        self, loss: Loss, parameters: dict[str, Tensor]
    ) -> Iterator[tuple[Gradients, float]]:
        if rates := self.rates:
            pairs = zip(loss, (rates.locating, rates.naming), strict=True)
            total = torch.stack([rate * term.mean() for term, rate in pairs if term]).sum()
            yield self.project(_gradients(total, parameters)), 1.0
            return
        for term, rate, share in zip(loss, _OUTPUT_RATES, _LOSS_SHARES, strict=True):
            if term is None:
                continue
            gradients = _gradients(term.total, parameters)
            allowed = self.project(gradients)
            slope = float(sum((gradients[name] * allowed[name]).sum() for name in gradients))
            if slope > 0:
                yield allowed, _wanted_fall(term, rate, share) / slope


def _wanted_fall(term: Term, rate: float, share: float) -> float:
    if term.outputs is None:
        return share * term.total.item()
    (delta,) = torch.autograd.grad(term.total, term.outputs, retain_graph=True)
    return rate * float(delta.square().sum())


def _gradients(loss: Tensor, parameters: dict[str, Tensor]) -> Gradients:
    found = torch.autograd.grad(loss, [*parameters.values()], retain_graph=True, allow_unused=True)
    return {name: g for name, g in zip(parameters, found, strict=True) if g is not None}

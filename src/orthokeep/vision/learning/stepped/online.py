"""One step for each view of an image, in a direction that the memory allows.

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

from orthokeep.core.memory.fitting import fitted
from orthokeep.core.memory.memory import Memory
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.models.protocols import Steppable
from orthokeep.vision.models.pytorch.adapter import learning_parameters
from orthokeep.vision.models.pytorch.tensors import Loss, Targets, Term

Gradients = dict[str, Tensor]
Projection = Callable[[Gradients], Gradients]

_AVERAGING = 10
_OUTPUT_RATES, _LOSS_SHARES = (0.1, 4.0), (0.05, 1.0)  # each for localisation and classification


class Stepper:
    """Changes `adapter` in place. With `rates`, it takes the paper's plain steps, unaveraged."""

    def __init__(
        self, adapter: Steppable, project: Projection, rates: tuple[float, float] | None = None
    ) -> None:
        self.adapter, self.project, self.rates, self.steps = adapter, project, rates, 0
        self.moving = adapter if rates else adapter.copy()  # of which `adapter` is the average

    def step(self, loss_of: Callable[[Steppable], Loss]) -> bool:
        """Returns false, and changes nothing, if the loss is not finite."""
        if not any(loss := loss_of(self.moving)):
            return True
        if not loss.mean().isfinite():
            return False
        weights, self.steps = learning_parameters(self.moving), self.steps + 1
        moves = [*self._moves(loss, weights)]
        with torch.no_grad():
            for size, direction in moves:
                for name, part in direction.items() if size else ():
                    weights[name] -= size * part
            if self.moving is not self.adapter:
                for name, average in learning_parameters(self.adapter).items():
                    average.lerp_(weights[name], min(_AVERAGING / self.steps, 1))
        return True

    def _moves(self, loss: Loss, weights: Gradients) -> Iterator[tuple[float, Gradients]]:
        """Each is a step's size, and its projected gradient."""
        if self.rates:
            terms = [
                rate * term.mean() for term, rate in zip(loss, self.rates, strict=True) if term
            ]
            yield 1, self.project(_gradients(torch.stack(terms).sum(), weights))
            return
        for term, rate, share in zip(loss, _OUTPUT_RATES, _LOSS_SHARES, strict=True):
            if term:
                allowed = self.project(gradients := _gradients(term.total, weights))
                slope = float(sum((gradients[name] * allowed[name]).sum() for name in gradients))
                yield _wanted_decrease(term, rate, share) / slope if slope > 0 else 0, allowed


def _wanted_decrease(term: Term, rate: float, share: float) -> float:
    if term.outputs is None:
        return share * term.total.item()
    (delta,) = torch.autograd.grad(term.total, term.outputs, retain_graph=True)
    return rate * float(delta.square().sum())


def _gradients(loss: Tensor, parameters: dict[str, Tensor]) -> Gradients:
    found = torch.autograd.grad(loss, [*parameters.values()], retain_graph=True, allow_unused=True)
    return {name: g for name, g in zip(parameters, found, strict=True) if g is not None}


def box_steps(adapter: Steppable, memory: Memory) -> Callable[[Any, Detections], bool]:
    """Steps on the localisation loss alone, each for one view's `inputs` and labels."""
    stepper = Stepper(adapter, fitted(memory, adapter.model).project)

    def step(inputs: Any, labels: Detections) -> bool:
        targets = Targets.of(labels, adapter.device)
        return stepper.step(lambda moving: Loss(moving.loss_terms(inputs, targets).localisation))

    return step

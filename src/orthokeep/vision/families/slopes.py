"""The gradients of a PyTorch family's loss, for one step. lesson/steps.py says how it is sized."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orthokeep.vision.families.base import OUTPUT_RATES, Gradients, Slope
from orthokeep.vision.families.types import Loss, Term

_LOSS_SHARES = (0.05, 1.0)  # for localisation and for classification


def sized_slopes(loss: Loss, parameters: dict[str, Tensor]) -> list[Slope]:
    return [
        Slope(_gradients(term.total, parameters), _wanted_fall(term, rate, share))
        for term, rate, share in zip(loss, OUTPUT_RATES, _LOSS_SHARES, strict=True)
        if term
    ]


def fixed_slopes(loss: Loss, parameters: dict[str, Tensor], rates: Sequence[float]) -> list[Slope]:
    terms = [rate * term.mean() for term, rate in zip(loss, rates, strict=True) if term]
    return [Slope(_gradients(torch.stack(terms).sum(), parameters), None)]


def _wanted_fall(term: Term, rate: float, share: float) -> float:
    if term.outputs is None:
        return share * term.total.item()
    (delta,) = torch.autograd.grad(term.total, term.outputs, retain_graph=True)
    return rate * float(delta.square().sum())


def _gradients(loss: Tensor, parameters: dict[str, Tensor]) -> Gradients:
    found = torch.autograd.grad(loss, [*parameters.values()], retain_graph=True, allow_unused=True)
    return {name: g for name, g in zip(parameters, found, strict=True) if g is not None}

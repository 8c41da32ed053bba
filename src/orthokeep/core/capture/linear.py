"""Linear maps. Every dimension between the first and the last holds positions."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.core.capture.rules import Patches, Use, rule


def _patches(inputs: Tensor, deltas: Tensor) -> Patches:
    return Patches(*(torch.atleast_2d(part).unsqueeze(-2) for part in (inputs, deltas)))


@rule(F.linear)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Use | None:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return Use(weight, bias, partial(_patches, input))


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def product(input: Tensor, other: Tensor) -> Use | None:
    return Use(other, None, partial(_patches, input), "columns") if other.ndim == 2 else None


@rule(torch.addmm)
def added_product(input: Tensor, mat1: Tensor, mat2: Tensor, **scaling: float) -> Use | None:
    if scaling or input.shape != mat2.shape[1:]:
        return None
    return Use(mat2, input, partial(_patches, mat1), "columns")

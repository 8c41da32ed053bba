"""Linear layers. Every dimension between the first and the last holds positions."""

import math

from torch import Tensor, nn

from orthokeep.capture.rules import rule
from orthokeep.layer import Factors


@rule(nn.Linear)
def linear(module: nn.Linear, inputs: Tensor, deltas: Tensor) -> Factors:
    leading = (len(inputs) if inputs.ndim > 1 else 1), 1, math.prod(inputs.shape[1:-1])
    return Factors(
        inputs.reshape(*leading, inputs.shape[-1]), deltas.reshape(*leading, deltas.shape[-1])
    )

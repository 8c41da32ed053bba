"""What capturing hands to a memory: a batch's gradients for one layer, not yet multiplied out."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_ROOM = 1e-3  # leaves enough for a million such batches


class Factors(NamedTuple):
    """A sample's gradient is the sum of δxᵀ over its positions.

    A position is one place where the layer was applied: a pixel, a token, or a further call.
    Where only the gradient is known, its rows serve as the inputs, and there are no deltas.
    """

    inputs: Tensor  # (samples, groups, positions, columns), with a column of ones for the bias
    deltas: Tensor | None  # (samples, groups, positions, rows): the gradient at the output

    def gradients(self) -> Tensor:
        """The columns of A, as (samples, groups, rows, columns)."""
        return self.inputs if self.deltas is None else self.deltas.mT @ self.inputs

    def squares(self) -> Tensor:
        """The sum of the squared gradients, without building them all at once."""
        inputs, deltas = self
        if deltas is None:
            return inputs.square().sum(0)
        if inputs.shape[2] == 1:
            return Factors(inputs.square(), deltas.square()).pooled().gradients()[0]
        total = (deltas[0].mT @ inputs[0]).square_()
        for x, delta in zip(inputs[1:], deltas[1:], strict=True):
            total.addcmul_(gradient := delta.mT @ x, gradient)
        return total

    def weighted_inputs(self) -> Tensor:
        """‖δ‖x at each position."""
        inputs, deltas = self
        return inputs if deltas is None else inputs * deltas.norm(dim=3, keepdim=True)

    def pooled(self) -> "Factors":
        """The same positions, all counted as one sample."""
        inputs, deltas = self
        return Factors(_pooled(inputs), None if deltas is None else _pooled(deltas))

    def to(self, device: torch.device) -> "Factors":
        inputs, deltas = self
        return Factors(inputs.to(device), None if deltas is None else deltas.to(device))

    def finite(self) -> bool:
        return all(part.sum().isfinite() for part in self if part is not None)

    def fit(self) -> bool:
        """Whether sums of their squares stay within their precision's range."""
        lengths = [float(part.norm()) for part in self if part is not None]
        return max(*lengths, math.prod(lengths)) < _ROOM * torch.finfo(self.inputs.dtype).max ** 0.5


def _pooled(part: Tensor) -> Tensor:
    return part.transpose(0, 1).flatten(1, 2)[None]

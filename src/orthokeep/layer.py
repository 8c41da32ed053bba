"""A layer as the algebra sees it: weight and bias side by side in one matrix."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from orthokeep.errors import InputError


class Shape(NamedTuple):
    """A grouped convolution is one matrix for each group. Any other layer has one group."""

    groups: int
    rows: int
    columns: int


class Layer(BaseModel, frozen=True):
    parameters: dict[str, tuple[PositiveInt, ...]]  # full name to shape, weight before bias
    groups: PositiveInt = 1

    @property
    def shape(self) -> Shape:
        shapes = list(self.parameters.values())
        columns = sum(math.prod(shape[1:]) for shape in shapes)
        return Shape(self.groups, shapes[0][0] // self.groups, columns)

    def fitted(self, tensors: Mapping[str, Tensor]) -> "Layer":
        """This layer with the rows of `tensors`, which may have grown but not otherwise changed."""
        given = {name: tuple(tensors[name].shape) for name in self.parameters if name in tensors}
        if given.items() <= self.parameters.items():
            return self
        rows = next(iter(given.values()))[:1]
        for name, shape in given.items():
            before = self.parameters[name]
            if shape != rows + before[1:] or rows < before[:1] or self.groups > 1:
                raise InputError(
                    f"{name} has shape {list(shape)}, but the memory was made for {list(before)}; "
                    "an ungrouped layer may gain outputs, and nothing else may change"
                )
        return Layer(parameters={name: rows + old[1:] for name, old in self.parameters.items()})

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """The (groups, rows, columns) matrix of these tensors, with zeros for a missing one."""
        like = next(tensors[name] for name in self.parameters if name in tensors)
        parts = [
            tensors[name] if name in tensors else like.new_zeros(shape)
            for name, shape in self.parameters.items()
        ]
        return torch.cat([part.reshape(*self.shape[:2], -1) for part in parts], 2)

    def split(self, matrix: Tensor) -> dict[str, Tensor]:
        parts = matrix.split([math.prod(shape[1:]) for shape in self.parameters.values()], 2)
        return {
            name: part.reshape(shape)
            for (name, shape), part in zip(self.parameters.items(), parts, strict=True)
        }


class Factors(NamedTuple):
    """A batch's gradients for one layer, before they are multiplied out.

    A position is one place where the layer was applied: a pixel, a token, or a further call.
    """

    inputs: Tensor  # (samples, groups, positions, columns), with a column of ones for the bias
    deltas: Tensor  # (samples, groups, positions, rows): the gradient at the layer's output

    def gradients(self) -> Tensor:
        """The columns of A, as (samples, groups, rows, columns)."""
        return self.deltas.mT @ self.inputs

    def pooled(self) -> "Factors":
        """The same positions, all counted as one sample."""
        return Factors(*(part.transpose(0, 1).flatten(1, 2)[None] for part in self))

"""A layer as the algebra sees it: weight and bias side by side in one matrix for each group."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from pydantic import BaseModel, PositiveInt

from orthokeep.arrays import Array, library_of, zeros
from orthokeep.errors import InputError

# How the parameters make up the matrix, whose rows are the outputs and whose columns the inputs.
Form = Literal[
    "rows",  # the weight's first dimension holds the outputs: linear layers and convolutions
    "columns",  # its second does: transposed convolutions, and x @ weight
    "scales",  # each element is a group with one output: normalisation
    "table",  # each entry is a group with one input: embeddings
    "flat",  # the last dimension holds the columns: a vector, or a stack of them
]

Shapes = Mapping[str, Sequence[int]]  # by parameter name


class Shape(NamedTuple):
    groups: int
    rows: int
    columns: int


class Layer(BaseModel, frozen=True):
    parameters: dict[str, tuple[PositiveInt, ...]]  # full name to shape, weight before bias
    form: Form = "rows"
    groups: PositiveInt = 1  # of a convolution

    @cached_property
    def shape(self) -> Shape:
        first, size = next(iter(self.parameters.values())), sum(self._sizes)
        match self.form:
            case "rows":
                groups, rows = self.groups, first[0] // self.groups
            case "columns":
                groups, rows = self.groups, first[1]
            case "scales":
                groups, rows = math.prod(first), 1
            case "table":
                groups, rows = first[0], math.prod(first[1:])
            case "flat":
                groups, rows = 1, size // next((n for n in reversed(first) if n > 1), 1)
        return Shape(groups, rows, size // (groups * rows))

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.parameters.values()]

    @cached_property
    def widths(self) -> list[int]:
        """The columns that each parameter takes."""
        return [size // (self.shape.groups * self.shape.rows) for size in self._sizes]

    def fitted(self, shapes: Shapes) -> "Layer":
        """This layer with these shapes, whose first dimension may have grown."""
        given = {name: tuple(shapes[name]) for name in self.parameters if name in shapes}
        if given.items() <= self.parameters.items():
            return self
        first = next(iter(given.values()))[:1]
        grown = {name: first + before[1:] for name, before in self.parameters.items()}
        for name, shape in given.items():
            before = self.parameters[name]
            fixed = self.groups > 1 or self.form == "columns" or not before
            if fixed or shape != grown[name] or shape < before:
                raise InputError(
                    f"{name} has shape {list(shape)}, but the memory was made for {list(before)}; "
                    "an ungrouped layer may gain outputs, in its first dimension, and nothing else "
                    "may change"
                )
        return Layer(parameters=grown, form=self.form)

    def join(self, tensors: Mapping[str, Array]) -> Array:
        """Their (groups, rows, columns) matrix, with zeros for a missing one. It may be a view."""
        like = next(tensors[name] for name in self.parameters if name in tensors)
        parts = [
            tensors[name] if name in tensors else zeros(like, *shape)
            for name, shape in self.parameters.items()
        ]
        if self.form == "columns":
            parts[0] = parts[0].unflatten(0, (self.groups, -1)).transpose(1, 2)
        parts = [part.reshape(*self.shape[:2], -1) for part in parts]
        return library_of(like).concat(parts, axis=2) if len(parts) > 1 else parts[0]

    def split(self, matrix: Array) -> dict[str, Array]:
        parts = [matrix[..., start:end] for start, end in pairwise([0, *accumulate(self.widths)])]
        if self.form == "columns":
            inputs = next(iter(self.parameters.values()))[0] // self.groups
            parts[0] = parts[0].unflatten(2, (inputs, -1)).transpose(1, 2)
        return {
            name: part.reshape(shape)
            for (name, shape), part in zip(self.parameters.items(), parts, strict=True)
        }

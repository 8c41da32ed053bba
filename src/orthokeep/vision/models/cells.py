"""What our detector says at each cell of its feature maps, and the dense head that reads it.

A box head has learned to ignore what had no label, and that is what a new class usually is. But its
box at a cell on such an object is about right. So for each class that a lesson adds, a linear dense
head says at which cells to believe the box, and how to adjust it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Array, Floats, Indices, library_of

MIN_OBJECTNESS = 0.02  # below which a cell proposes nothing
STRIDES = (8, 16, 32)  # pixels to a cell, on each level of the feature maps

EXTRA = 5  # inputs after a cell's features: the box head's box, encoded, and a constant 1
_SMALLEST_SIDE = 2.0  # pixels
_USUAL_SIDE = 4  # cells
_MOST_STRETCH = 4.0  # from that side, as a logarithm


class Grid(NamedTuple):
    """The cells of all levels in a row."""

    centres: Array  # (cells, 2): x, y
    strides: Array  # (cells,)


class CellOutputs(NamedTuple):
    """For one image."""

    features: list[Array]  # for each level, (its cells, features)
    boxes: Array  # (cells, 4): of the object that each cell lies on
    logits: Array  # (cells,): of the objectness
    grid: Grid


def on_their_levels(strides: Array, boxes: Array, sizes: tuple[float, float]) -> Array:
    """(cells, boxes): whether a box is within `sizes` cells across, on the cell's level.

    The finest level also takes the smaller boxes, and the coarsest the larger ones.
    """
    strides = strides[:, None]
    across = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])) ** 0.5 / strides
    large_enough = (across >= sizes[0]) | (strides == STRIDES[0])
    return large_enough & ((across < sizes[1]) | (strides == STRIDES[-1]))


class DenseSettings(NamedTuple):
    """How a family's dense head is solved."""

    score_damping: float = 0.03  # as a share of each feature's variance
    shift_damping: float = 50.0  # as so many cells that need no shift
    few_images: float = 0.0  # at which the scores' damping is twice that
    emphasis: float = 0.0  # as how many more cells one at an object's middle counts
    usual_score: float = 0.15  # of least squares, from which an object is likely
    most_cells: int = 10**9  # of a level in one view, apart from those on objects


class DenseHead(NamedTuple):
    """Its rows are for the model's last classes. Until one is solved, it repeats the box head."""

    scores: Floats  # (classes, levels, inputs)
    shifts: Floats  # (classes, levels, inputs, 4)
    trust: Floats  # (classes,): the share of the objectness in a class's confidence
    objects: Floats  # (classes,): from how many a row was solved

    @classmethod
    def unsolved(cls, classes: int, inputs: int) -> "DenseHead":
        shapes = (row := (classes, len(STRIDES), inputs)), (*row, 4), classes
        scores, shifts, objects = (np.zeros(shape, np.float32) for shape in shapes)
        return cls(scores, shifts, objects + 1, objects)

    def at(self, rows: Array) -> "DenseHead":
        return DenseHead(*(part[rows] for part in self))

    def grown(self, more: int) -> "DenseHead":
        new = DenseHead.unsolved(more, self.scores.shape[2])
        return DenseHead(*map(np.concatenate, zip(self, new, strict=True)))

    def blended(self, which: Indices, new: "DenseHead") -> "DenseHead":
        """With the rows at `which` averaged with new ones, each weighted by its objects."""
        which, new = which[new.objects > 0], new.at(new.objects > 0)
        old, result = self.at(which), DenseHead(*map(np.copy, self))
        total = old.objects + new.objects
        for own, part in zip(result, old._toward(new, new.objects / total, total), strict=True):
            own[which] = part
        return result

    def cleared(self, row: int) -> "DenseHead":
        result = DenseHead(*map(np.copy, self))
        for part in result:
            part[row] = 0
        return result

    def merged(self, others: Sequence["DenseHead"], rows: Sequence[Sequence[int]]) -> "DenseHead":
        """With what each of these copies has learned since. `rows` are where its own lie."""
        result = self
        for other, own in zip(others, rows, strict=True):
            which = np.array(own, np.int64)
            learned = other.objects > self.objects[which]
            start, other = self.at(which[learned]), other.at(learned)
            gained = other.objects - start.objects
            since = start._toward(other, other.objects / gained, gained)
            result = result.blended(which[learned], since)
        return result

    def _toward(self, other: "DenseHead", shares: Floats, objects: Floats) -> "DenseHead":
        pairs = zip(self[:3], other[:3], strict=True)
        scores, shifts, trust = (a + ((b - a).T * shares).T for a, b in pairs)
        return DenseHead(scores, shifts, trust, objects)


DENSE_HEAD = tuple(
    f"finder.{name}" for name in DenseHead._fields
)  # its weights, as files name them


def inputs_of(cell_outputs: CellOutputs) -> list[Array]:
    """For each level. With the box head's box among them, a shift can also replace that box."""
    xp, codes = library_of(cell_outputs.boxes), encoded(cell_outputs.boxes, cell_outputs.grid)
    extra, inputs = xp.concat([codes, xp.ones_like(codes[:, :1])], axis=1), []
    for level in cell_outputs.features:
        inputs.append(xp.concat([level, extra[: level.shape[0]]], axis=1))
        extra = extra[level.shape[0] :]
    return inputs


def encoded(boxes: Array, grid: Grid) -> Array:
    """A box for each cell, as the offset of its middle and the logarithms of its sides."""
    low, high, unit = boxes[:, :2], boxes[:, 2:], _USUAL_SIDE * grid.strides[:, None]
    xp, sides = library_of(boxes), (high - low).clip(min=_SMALLEST_SIDE)
    return xp.concat([((low + high) / 2 - grid.centres) / unit, xp.log(sides / unit)], axis=1)


def decoded(codes: Array, grid: Grid) -> Array:
    xp, unit = library_of(codes), _USUAL_SIDE * grid.strides[:, None]
    middles = grid.centres + unit * codes[:, :2]
    halves = unit * xp.exp(codes[:, 2:].clip(-_MOST_STRETCH, _MOST_STRETCH)) / 2
    return xp.concat([middles - halves, middles + halves], axis=1)

"""The finder: a linear layer that finds the classes which lessons have added.

A locator has learned to ignore what had no label, and that is what a new class usually is. But its
box at a cell on such an object is about right. So for each added class, the finder says at which
cells to believe the box, and how to adjust it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Array, Floats, Indices, library_of
from orthokeep.vision.families.cells import STRIDES, Grid, Located

EXTRA = 5  # inputs after a cell's features: the locator's box, encoded, and a constant 1
_SMALLEST_SIDE = 2.0  # pixels
_USUAL_SIDE = 4  # cells
_MOST_STRETCH = 4.0  # from that side, as a logarithm


class Finder(NamedTuple):
    """Its rows are for the model's last classes. Until one is solved, it repeats the locator."""

    scores: Floats  # (classes, levels, inputs)
    shifts: Floats  # (classes, levels, inputs, 4)
    trust: Floats  # (classes,): the share of the locator's objectness in a class's confidence
    objects: Floats  # (classes,): from how many a row was solved

    @classmethod
    def unsolved(cls, classes: int, inputs: int) -> "Finder":
        shapes = (row := (classes, len(STRIDES), inputs)), (*row, 4), classes
        scores, shifts, objects = (np.zeros(shape, np.float32) for shape in shapes)
        return cls(scores, shifts, objects + 1, objects)

    def at(self, rows: Array) -> "Finder":
        return Finder(*(part[rows] for part in self))

    def grown(self, more: int) -> "Finder":
        new = Finder.unsolved(more, self.scores.shape[2])
        return Finder(*map(np.concatenate, zip(self, new, strict=True)))

    def blended(self, which: Indices, new: "Finder") -> "Finder":
        """With the rows at `which` averaged with new ones, each weighted by its objects."""
        which, new = which[new.objects > 0], new.at(new.objects > 0)
        old, result = self.at(which), Finder(*map(np.copy, self))
        total = old.objects + new.objects
        for own, part in zip(result, old._toward(new, new.objects / total, total), strict=True):
            own[which] = part
        return result

    def cleared(self, row: int) -> "Finder":
        result = Finder(*map(np.copy, self))
        for part in result:
            part[row] = 0
        return result

    def joined(self, others: Sequence["Finder"], rows: Sequence[Sequence[int]]) -> "Finder":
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

    def _toward(self, other: "Finder", shares: Floats, objects: Floats) -> "Finder":
        pairs = zip(self[:3], other[:3], strict=True)
        scores, shifts, trust = (a + ((b - a).T * shares).T for a, b in pairs)
        return Finder(scores, shifts, trust, objects)


def inputs_of(located: Located) -> list[Array]:
    """For each level. With the locator's box among them, a shift can also replace that box."""
    xp, codes = library_of(located.boxes), encoded(located.boxes, located.grid)
    extra, inputs = xp.concat([codes, xp.ones_like(codes[:, :1])], axis=1), []
    for level in located.features:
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

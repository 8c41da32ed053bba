"""What a detector says at each cell of its feature maps."""

from typing import NamedTuple

from orthokeep.arrays import Array

STRIDES = (8, 16, 32)  # pixels to a cell, on each level of the feature maps
_JITTER = 0.1  # of a box's side


class Grid(NamedTuple):
    """The cells of all levels in a row."""

    centres: Array  # (cells, 2): x, y
    strides: Array  # (cells,)


class Located(NamedTuple):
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


def shifted(boxes: Array, chances: Array) -> Array:
    """The class head will be given the locator's boxes, which are a little off.

    `chances` has a random number from 0 to 1 for each side.
    """
    return boxes + _JITTER * (boxes[:, [2, 3, 2, 3]] - boxes[:, [0, 1, 0, 1]]) * (2 * chances - 1)

"""Solving the dense head by least squares, from sums over cells.

For each level, a class's score is the ridge regression of a bump at the middle of its objects on
the cells' features. The shift of a cell's box is another, over the cells on those objects alone.
Both need only the products XᵀX and XᵀY, so an image is seen once and no step is taken.
"""

from collections.abc import Sequence

import numpy as np

from orthokeep.arrays import Floats, with_zeros
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.models.cells import (
    EXTRA,
    STRIDES,
    CellOutputs,
    Grid,
    encoded,
    inputs_of,
    on_their_levels,
)

_SIZES_IN_CELLS = (2.5, 10.0)  # an object belongs to the levels on which it is so many across
_BUMP = 0.175  # its deviation, as a share of the object's side
_FAINTEST = 0.2  # of the bump
_SCORE_DAMPING = 0.03  # as a share of each feature's variance
_SHIFT_DAMPING = 50.0  # as so many cells that need no shift
_BOX_FREEDOM = 0.002  # the share of that damping which the box head's own box gets


class NormalEquations:
    """Running sums for each level. The last input is a constant 1.

    The two square sums are symmetric, so one array holds both, which halves their RAM:
    that of all cells below its diagonal, and that of the cells on objects above it.
    """

    def __init__(self, classes: Sequence[int], inputs: int) -> None:
        self.classes, shape = list(classes), (len(STRIDES), inputs)
        self.squares = np.zeros((len(STRIDES), inputs + 1, inputs), np.float32)
        self.scores, self.shifts = np.zeros((*shape, len(classes))), np.zeros((*shape, 4))

    def add(self, cell_outputs: CellOutputs, objects: Detections, views: int) -> None:
        """One of `views` views of an image, in which these classes have all their labels."""
        wanted = objects.classes[:, None] == np.array(self.classes)
        boxes, wanted, grid = objects.boxes[wanted.any(1)], wanted[wanted.any(1)], cell_outputs.grid
        bumps = with_zeros(_bumps(grid, boxes), 1)  # (cells, objects + 1)
        height, owners = bumps.max(1) / views, bumps.argmax(1)
        scores = height[:, None] * with_zeros(wanted, 1, 0)[owners]
        shifts = encoded(with_zeros(boxes, 1, 0)[owners], grid) - encoded(cell_outputs.boxes, grid)
        for level, x in enumerate(inputs_of(cell_outputs)):
            own = grid.strides == STRIDES[level]
            self.squares[level, 1:] += np.tril(x.T @ x) / views
            if (on := height[own] > 0).any():
                weighted = x[on].T * height[own][on]
                self.squares[level, :-1] += np.triu(weighted @ x[on])
                self.scores[level] += x[on].T @ scores[own][on]
                self.shifts[level] += weighted @ shifts[own][on]


def solved(equations: Sequence[NormalEquations]) -> tuple[Floats, Floats]:
    """The dense head's `scores` and `shifts` for all of these sums together."""
    each = [_solved_level(equations, level) for level in range(len(STRIDES))]
    scores, shifts = (np.stack(parts).astype(np.float32) for parts in zip(*each, strict=True))
    return scores.transpose(2, 0, 1), shifts[None].repeat(scores.shape[2], 0)


def mean_scores(trials: Sequence[tuple[Floats, NormalEquations]], usual: float) -> Floats:
    """For each class, what the `scores` of each pair give on the objects in its equations.

    Each cell counts by its bump. The `usual` score counts as one cell more.
    """
    totals = sum(np.einsum("cli,lic->c", scores, own.scores) for scores, own in trials)
    heights = sum(own.scores[:, -1].sum(0) for _, own in trials)
    return np.asarray((totals + usual) / (heights + 1))


def _solved_level(equations: Sequence[NormalEquations], level: int) -> tuple[Floats, Floats]:
    both, scores, shifts = (
        np.stack([getattr(own, name)[level] for own in equations]).sum(0, np.float64)
        for name in ("squares", "scores", "shifts")
    )
    squares, shift_squares = _mirrored(both[1:]), _mirrored(both[:-1].T)
    cells = squares[-1, -1]
    variances = squares.diagonal() / cells - np.square(squares[-1] / cells)
    variances = variances.clip(min=0) + 0.05 * variances.mean() + 1e-9
    variances[-1] = 1 / _SHIFT_DAMPING  # the constant is all but free
    for_scores = np.linalg.solve(squares + np.diag(_SCORE_DAMPING * cells * variances), scores)
    variances[-EXTRA:-1] *= _BOX_FREEDOM
    return for_scores, np.linalg.solve(shift_squares + np.diag(_SHIFT_DAMPING * variances), shifts)


def _mirrored(lower: Floats) -> Floats:
    return np.tril(lower) + np.tril(lower, -1).T


def _bumps(grid: Grid, boxes: Floats) -> Floats:
    """(cells, boxes): 1 at a box's middle, on the levels that suit its size."""
    strides, sides = grid.strides[:, None], boxes[:, 2:] - boxes[:, :2]
    fits = on_their_levels(grid.strides, boxes, _SIZES_IN_CELLS)
    deviations = np.maximum(_BUMP * sides, strides[..., None] / 2)
    offsets = (grid.centres[:, None] - (boxes[:, :2] + boxes[:, 2:]) / 2) / deviations
    heights = np.exp(-np.square(offsets).sum(2) / 2) * fits
    return heights * (heights > _FAINTEST)

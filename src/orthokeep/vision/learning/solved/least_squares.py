"""Solving the dense head by least squares, from sums over cells.

For each level, a class's score is the ridge regression of a bump at the middle of its objects on
the cells' features. The shift of a cell's box is another, over the cells on those objects alone.
Both need only the products XᵀX and XᵀY, so an image is seen once and no step is taken.
"""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from orthokeep.arrays import Floats, with_zeros
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.models.cells import (
    EXTRA,
    STRIDES,
    CellOutputs,
    DenseSettings,
    Grid,
    encoded,
    inputs_of,
    on_their_levels,
)

_SIZES_IN_CELLS = (2.5, 10.0)  # an object belongs to the levels on which it is so many across
_BUMP = 0.175  # its deviation, as a share of the object's side
_FAINTEST = 0.2  # of the bump
_USUAL = DenseSettings()
_BOX_FREEDOM = 0.002  # the share of the shifts' damping which the box head's own box gets


class NormalEquations:
    """Running sums for each level. The last input is a constant 1.

    The two square sums are symmetric, so one array holds both, which halves their RAM:
    that of all cells below its diagonal, and that of the cells on objects above it.
    """

    def __init__(
        self, classes: Sequence[int], inputs: int, settings: DenseSettings = _USUAL
    ) -> None:
        self.classes, self.settings, shape = list(classes), settings, (len(STRIDES), inputs)
        self.images = np.zeros(())
        self._rng = np.random.default_rng(0)
        self.squares: Floats = np.zeros((len(STRIDES), inputs + 1, inputs), np.float32)
        self.scores, self.shifts = np.zeros((*shape, len(classes))), np.zeros((*shape, 4))

    def add(self, cell_outputs: CellOutputs, objects: Detections, views: int) -> None:
        """One of `views` views of an image, in which these classes have all their labels."""
        self.images += 1 / views
        wanted = objects.classes[:, None] == np.array(self.classes)
        boxes, wanted, grid = objects.boxes[wanted.any(1)], wanted[wanted.any(1)], cell_outputs.grid
        bumps = with_zeros(_bumps(grid, boxes), 1)  # (cells, objects + 1)
        height, owners = bumps.max(1) / views, bumps.argmax(1)
        scores = (height * (1 + self.settings.emphasis * bumps.max(1)))[:, None] * with_zeros(
            wanted, 1, 0
        )[owners]
        shifts = encoded(with_zeros(boxes, 1, 0)[owners], grid) - encoded(cell_outputs.boxes, grid)
        for level, x in enumerate(inputs_of(cell_outputs)):
            own = grid.strides == STRIDES[level]
            on, share = height[own] > 0, min(self.settings.most_cells / len(x), 1)
            weights = np.where(on, 1, (self._rng.random(len(x)) < share) / share) / views
            _add_squares(self.squares[level, 1:], x, weights, _triangle(x.shape[1]))
            if on.any():
                _add_squares(
                    self.squares[level, :-1], x, height[own], _triangle(x.shape[1], upper=True)
                )
                self.scores[level] += x[on].T @ scores[own][on]
                self.shifts[level] += x[on].T @ (shifts[own] * height[own, None])[on]


def _add_squares(sums: Floats, x: Floats, weights: Floats, part: NDArray[np.bool_]) -> None:
    rows = x[weights > 0]
    rows *= np.sqrt(weights[weights > 0, None], dtype=x.dtype)
    np.add(sums, rows.T @ rows, out=sums, where=part)


@lru_cache(2)
def _triangle(side: int, *, upper: bool = False) -> NDArray[np.bool_]:
    lower = np.tri(side, dtype=bool)
    return lower.T.copy() if upper else lower


def solved(equations: Iterable[NormalEquations]) -> tuple[Floats, Floats]:
    """The dense head's `scores` and `shifts` for all of these sums together."""
    total = deepcopy(next(equations := iter(equations)))
    for other in equations:
        for name in ("squares", "scores", "shifts", "images"):
            getattr(total, name)[...] += getattr(other, name)
    each = [_solved_level(total, level) for level in range(len(STRIDES))]
    scores, shifts = (np.stack(parts).astype(np.float32) for parts in zip(*each, strict=True))
    return scores.transpose(2, 0, 1), shifts[None].repeat(scores.shape[2], 0)


def mean_scores(trials: Sequence[tuple[Floats, NormalEquations]], usual: float) -> Floats:
    """For each class, what the `scores` of each pair give on the objects in its equations.

    Each cell counts by its bump. The `usual` score counts as one cell more.
    """
    totals = sum(np.einsum("cli,lic->c", scores, own.scores) for scores, own in trials)
    heights = sum(own.scores[:, -1].sum(0) for _, own in trials)
    return np.asarray((totals + usual) / (heights + 1))


def _solved_level(total: NormalEquations, level: int) -> tuple[Floats, Floats]:
    settings, size = total.settings, total.squares.shape[2]
    both, scores, shifts = total.squares[level], total.scores[level], total.shifts[level]
    cells = both[-1, -1]
    variances = both[1:].diagonal() / cells - np.square(both[-1].astype(np.float64) / cells)
    variances = variances.clip(min=0) + 0.05 * variances.mean() + 1e-9
    variances[-1] = 1 / settings.shift_damping  # the constant is all but free

    def solution(lower: Floats, damping: Floats, wanted: Floats) -> Floats:
        matrix = np.where(_triangle(size), lower, lower.T).astype(np.float64)
        matrix[np.diag_indices(size)] += damping
        return np.linalg.solve(matrix, wanted)

    emphasised = both[1:] + settings.emphasis * both[:-1].T
    damping = settings.score_damping * (1 + settings.few_images / total.images)
    for_scores = solution(emphasised, damping * cells * variances, scores)
    variances[-EXTRA:-1] *= _BOX_FREEDOM
    return for_scores, solution(both[:-1].T, settings.shift_damping * variances, shifts)


def _bumps(grid: Grid, boxes: Floats) -> Floats:
    """(cells, boxes): 1 at a box's middle, on the levels that suit its size."""
    strides, sides = grid.strides[:, None], boxes[:, 2:] - boxes[:, :2]
    fits = on_their_levels(grid.strides, boxes, _SIZES_IN_CELLS)
    deviations = np.maximum(_BUMP * sides, strides[..., None] / 2)
    offsets = (grid.centres[:, None] - (boxes[:, :2] + boxes[:, 2:]) / 2) / deviations
    heights = np.exp(-np.square(offsets).sum(2) / 2) * fits
    return heights * (heights > _FAINTEST)

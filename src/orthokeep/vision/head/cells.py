"""Solving the finder by least squares, from sums over cells.

For each level, a class's score is the ridge regression of a bump at the middle of its objects on
the cells' features. The shift of a cell's box is another, over the cells on those objects alone.
Both need only the products XᵀX and XᵀY, so an image is seen once and no step is taken.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.vision.families.cells import STRIDES, Grid, Located, on_their_levels
from orthokeep.vision.families.finder import EXTRA, encoded, inputs_of
from orthokeep.vision.families.types import Objects

_SIZES_IN_CELLS = (2.5, 10.0)  # an object belongs to the levels on which it is so many across
_BUMP = 0.175  # its deviation, as a share of the object's side
_FAINTEST = 0.2  # of the bump
_SCORE_DAMPING = 0.03  # as a share of each feature's variance
_SHIFT_DAMPING = 50.0  # as so many cells that need no shift
_BOX_FREEDOM = 0.002  # the share of that damping which the locator's own box gets


class CellTally:
    """Running sums for each level, in float64 on the CPU. The last input is a constant 1."""

    def __init__(self, classes: Sequence[int], inputs: int) -> None:
        self.classes, shape = list(classes), (len(STRIDES), inputs)
        self.squares, self.shift_squares = torch.zeros(2, *shape, shape[1], dtype=torch.float64)
        self.scores = torch.zeros(*shape, len(classes), dtype=torch.float64)
        self.shifts = torch.zeros(*shape, 4, dtype=torch.float64)

    def add(self, located: Located, objects: Objects, views: int) -> None:
        """One of `views` views of an image, in which these classes have all their labels."""
        wanted = objects.classes[:, None] == objects.classes.new_tensor(self.classes)
        boxes, wanted = objects.boxes[wanted.any(1)], wanted[wanted.any(1)]
        bumps = F.pad(_bumps(located.grid, boxes), (0, 1))  # (cells, objects + 1)
        height, owners = bumps.max(1)
        scores = height[:, None] * F.pad(wanted, (0, 0, 0, 1))[owners]
        wanted_boxes, grid = F.pad(boxes, (0, 0, 0, 1))[owners], located.grid
        shifts = encoded(wanted_boxes, grid) - encoded(located.boxes, grid)
        for level, x in enumerate(inputs_of(located)):
            own = grid.strides == STRIDES[level]
            on = height[own] > 0
            weighted = x[on].T * height[own][on]
            for sums, product in (
                (self.squares, x.T @ x),
                (self.scores, x[on].T @ scores[own][on]),
                (self.shift_squares, weighted @ x[on]),
                (self.shifts, weighted @ shifts[own][on]),
            ):
                sums[level].add_(product.cpu(), alpha=1 / views)


def solved(tallies: Sequence[CellTally]) -> tuple[Tensor, Tensor]:
    """The finder's `scores` and `shifts` for all of these sums together."""
    squares, scores, shift_squares, shifts = (
        torch.stack([getattr(tally, name) for tally in tallies]).sum(0)
        for name in ("squares", "scores", "shift_squares", "shifts")
    )
    cells = squares[:, -1, -1, None]
    variances = squares.diagonal(dim1=1, dim2=2) / cells - (squares[:, -1] / cells).square()
    variances = variances.clamp(min=0) + 0.05 * variances.mean(1, keepdim=True) + 1e-9
    variances[:, -1] = 1 / _SHIFT_DAMPING  # the constant is all but free
    for_scores = torch.linalg.solve(
        squares + (_SCORE_DAMPING * cells * variances).diag_embed(), scores
    )
    variances[:, -EXTRA:-1] *= _BOX_FREEDOM
    for_shifts = torch.linalg.solve(
        shift_squares + (_SHIFT_DAMPING * variances).diag_embed(), shifts
    )
    count = scores.shape[2]
    return for_scores.permute(2, 0, 1).float(), for_shifts.expand(count, -1, -1, -1).float()


def _bumps(grid: Grid, boxes: Tensor) -> Tensor:
    """(cells, boxes): 1 at a box's middle, on the levels that suit its size."""
    strides, sides = grid.strides[:, None], boxes[:, 2:] - boxes[:, :2]
    fits = on_their_levels(grid.strides, boxes, _SIZES_IN_CELLS)
    deviations = (_BUMP * sides).maximum(strides[..., None] / 2)
    offsets = (grid.centres[:, None] - (boxes[:, :2] + boxes[:, 2:]) / 2) / deviations
    heights = (-offsets.square().sum(2) / 2).exp() * fits
    return heights * (heights > _FAINTEST)

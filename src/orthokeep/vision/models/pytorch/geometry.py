"""Cells, overlaps and suppression in torch, in matrix forms that export as they are."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.vision.models.cells import MIN_OBJECTNESS, STRIDES, Grid
from orthokeep.vision.models.pytorch.pooling import cell_centres

_SAME_BOX_IOU = 0.75  # whatever the classes, so that a vest survives on a person
_SAME_CLASS_IOU = 0.5
_VOTING_IOU = 0.6


def grid_of(maps: Sequence[Tensor], strides: Sequence[int] = STRIDES) -> Grid:
    centres, sizes = [], []
    for level, stride in zip(maps, strides, strict=True):
        ys, xs = (cell_centres(count, stride, level.device) for count in level.shape[-2:])
        own = torch.stack(torch.meshgrid(ys, xs, indexing="ij")[::-1], 2).flatten(0, 1)
        centres.append(own)
        sizes.append(torch.full_like(own[:, 0], stride))
    return Grid(torch.cat(centres), torch.cat(sizes))


def resampled(maps: Tensor, stride: int, wanted: int, mode: str = "bilinear") -> Tensor:
    if wanted > stride:
        return F.avg_pool2d(maps, wanted // stride)
    if wanted < stride:
        return F.interpolate(maps, scale_factor=stride // wanted, mode=mode)
    return maps


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """The intersection over union of boxes, which broadcast against each other."""
    (a0, b0, a1, b1), (x0, y0, x1, y1) = first.unbind(-1), second.unbind(-1)
    width, height = a1.minimum(x1) - a0.maximum(x0), b1.minimum(y1) - b0.maximum(y0)
    shared = width.clamp(min=0) * height.clamp(min=0)
    return shared / ((a1 - a0) * (b1 - b0) + (x1 - x0) * (y1 - y0) - shared + 1e-6)


def distinct(
    boxes: Tensor, scores: Tensor, considered: int, most: int, *, fixed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The surest cells that no surer one nearly repeats, each with the mean of the boxes near it.

    Returns those boxes, their cells' indices, and whether each is real. If their number is `fixed`,
    it is made up to `most` with some that are not, and otherwise to one, since runtimes differ on
    empty arrays.
    """
    scores, cells = _top(scores * (scores > MIN_OBJECTNESS), considered, fixed=fixed)
    boxes = boxes[cells]
    overlaps = overlap(boxes[:, None], boxes)
    scores_left = scores * _unbeaten(overlaps > _SAME_BOX_IOU, scores)
    scores_left, kept = _top(scores_left, most, fixed=fixed)
    votes = (overlaps[kept] > _VOTING_IOU) * scores.square()
    return votes @ boxes / (votes.sum(1, keepdim=True) + 1e-12), cells[kept], scores_left > 0


def best_of_their_class(boxes: Tensor, classes: Tensor, scores: Tensor) -> Tensor:
    limits = torch.where(classes[:, None] == classes, _SAME_CLASS_IOU, _SAME_BOX_IOU)
    return _unbeaten(overlap(boxes[:, None], boxes) > limits, scores)


def _unbeaten(rivals: Tensor, scores: Tensor) -> Tensor:
    """Of two equal scores, the earlier wins."""
    index = torch.arange(scores.shape[0], device=scores.device)
    ahead = (scores > scores[:, None]) | ((scores == scores[:, None]) & (index < index[:, None]))
    return (rivals & ahead).float().sum(1) == 0


def _top(scores: Tensor, most: int, *, fixed: bool) -> tuple[Tensor, Tensor]:
    best, indices = F.pad(scores, (0, most)).topk(most)
    if not fixed:
        shown = (best > 0) | (torch.arange(most, device=best.device) == 0)
        best, indices = best[shown], indices[shown]
    return best, indices * (best > 0)

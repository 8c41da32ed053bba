"""What the pyramid is trained on, and the loss of its objectness in a lesson by steps.

Cells are assigned to objects by their fit, as in TOOD (task-aligned one-stage object detection).
A side's distance is learned as a distribution, as in Generalized Focal Loss.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import generalized_box_iou_loss

from orthokeep.vision.models.cells import CellOutputs, Grid
from orthokeep.vision.models.own.pyramid import BINS, boxes_from
from orthokeep.vision.models.pytorch.geometry import overlap
from orthokeep.vision.models.pytorch.tensors import Targets, Term

_CELLS_EACH = 10  # of an object
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6  # in a cell's fit
_LEAST_REACH = 6.0  # pixels from an object's middle, so that the smallest has a cell too
_SCORE_WEIGHT, _BOX_WEIGHT = 0.5, 5.0


class Assigned(NamedTuple):
    quality: Tensor  # (images, cells): the score to aim for, which is 0 for the background
    boxes: Tensor  # (images, cells, 4)
    classes: Tensor  # (images, cells)


@torch.no_grad()
def assigned(boxes: Tensor, scores: Tensor, grid: Grid, truth: Sequence[Targets]) -> Assigned:
    """Each object takes the cells inside it whose boxes and scores fit it best.

    `scores` is (images, cells, classes). An object's best cell aims for the overlap that it has.
    """
    wanted = pad_sequence([F.pad(one.boxes, (0, 0, 0, 1)) for one in truth], True)
    classes = pad_sequence([F.pad(one.classes, (0, 1), value=-1) for one in truth], True, -1)
    each = scores.transpose(1, 2).take_along_dim(classes.clamp(min=0)[..., None], 1)
    quality, owners = _assigned(boxes, each, grid, wanted, classes >= 0)
    return Assigned(quality, wanted.take_along_dim(owners[..., None], 1), classes.gather(1, owners))


def _assigned(
    boxes: Tensor, scores: Tensor, grid: Grid, wanted: Tensor, counted: Tensor
) -> tuple[Tensor, Tensor]:
    """Each cell's quality and object. `scores` is (images, objects, cells)."""
    low, high = wanted[:, :, None].chunk(2, 3)
    reach = ((high - low) / 2).clamp(min=_LEAST_REACH)
    inside = ((grid.centres - (low + high) / 2).abs() < reach).all(3) & counted[..., None]
    overlaps = overlap(wanted[:, :, None], boxes[:, None]) * inside  # (images, objects, cells)
    fit = scores**_SCORE_POWER * overlaps**_OVERLAP_POWER
    best = fit.topk(_CELLS_EACH).indices
    taken = (torch.zeros_like(fit).scatter(2, best, 1.0) > 0) & inside
    owners = (overlaps * taken).argmax(1)
    taken = taken & (owners[:, None] == torch.arange(wanted.shape[1], device=fit.device)[:, None])
    fit = fit * taken
    quality = fit / (fit.amax(2, True) + 1e-20) * (overlaps * taken).amax(2, True)
    return quality.amax(1), owners


def training_loss(
    objectness: Tensor, by_class: Tensor, side_logits: Tensor, grid: Grid, truth: Sequence[Targets]
) -> Tensor:
    """All three are logits for each image and cell. Scores `by_class` only shape the features."""
    boxes = boxes_from(side_logits, grid)
    quality, wanted, classes = assigned(boxes, by_class.sigmoid(), grid, truth)
    own = classes[..., None] == torch.arange(by_class.shape[2], device=classes.device)
    targets = quality[..., None] * F.pad(own, (1, 0), value=True)
    logits = torch.cat([objectness, by_class], 2)
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")

    image, cell = quality.nonzero().unbind(1)
    centres, wanted = grid.centres[cell], wanted[image, cell]
    reach = torch.cat([centres - wanted[:, :2], wanted[:, 2:] - centres], 1)
    reach = (reach / grid.strides[cell, None]).clamp(0, BINS - 1)
    shares = (1 - (reach[..., None] - torch.arange(BINS, device=reach.device)).abs()).clamp(min=0)
    spread = -(shares * side_logits[image, cell].log_softmax(2)).sum(2).mean(1)
    misfit = _BOX_WEIGHT * generalized_box_iou_loss(boxes[image, cell], wanted) + spread
    weighted = (misfit * quality[image, cell]).sum()
    return (_SCORE_WEIGHT * entropy + weighted) / quality.sum().clamp(min=1)


def objectness_term(cells: CellOutputs, boxes: Tensor) -> Term:
    """A focal loss for one image, whose `boxes` are all of its objects."""
    logits, truth = cells.logits, [Targets(boxes, boxes.new_zeros(len(boxes), dtype=torch.long))]
    scores = logits.sigmoid()
    (quality,) = assigned(cells.boxes[None], scores[None, :, None], cells.grid, truth).quality
    entropy = F.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return Term((entropy * (scores - quality) ** 2).sum(), int(quality.count_nonzero()), logits)

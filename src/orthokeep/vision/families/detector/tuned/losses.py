"""What the pyramid is trained on, and what a lesson corrects its objectness with.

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

from orthokeep.vision.families.cells import Grid, Located, overlap
from orthokeep.vision.families.detector.tuned.pyramid import BINS, boxes_from
from orthokeep.vision.families.types import Objects, Term

_CELLS_EACH = 10  # of an object
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6  # in a cell's fit
_LEAST_REACH = 6.0  # pixels from an object's middle, so that the smallest has a cell too
_SCORE_WEIGHT, _BOX_WEIGHT = 0.5, 5.0
_CORRECTION_WEIGHT = 10.0  # one linear layer can take longer steps than a whole locator
_FOUND_IOU = 0.5
_ABOUT_IOU = 0.4  # with an object, for a cell's box to be a claim about that object


class Assigned(NamedTuple):
    quality: Tensor  # (images, cells): the score to aim for, which is 0 for the background
    boxes: Tensor  # (images, cells, 4)
    classes: Tensor  # (images, cells)


@torch.no_grad()
def assigned(boxes: Tensor, scores: Tensor, grid: Grid, truth: Sequence[Objects]) -> Assigned:
    """Each object takes the cells inside it whose boxes and scores fit it best.

    `scores` is (images, cells, classes). An object's best cell aims for the overlap that it has.
    """
    wanted = pad_sequence([F.pad(one.boxes, (0, 0, 0, 1)) for one in truth], True)
    classes = pad_sequence([F.pad(one.classes, (0, 1), value=-1) for one in truth], True, -1)
    low, high = wanted[:, :, None].chunk(2, 3)
    reach = ((high - low) / 2).clamp(min=_LEAST_REACH)
    inside = ((grid.centres - (low + high) / 2).abs() < reach).all(3) & (classes >= 0)[..., None]
    overlaps = overlap(wanted[:, :, None], boxes[:, None]) * inside  # (images, objects, cells)
    own_scores = scores.transpose(1, 2).take_along_dim(classes.clamp(min=0)[..., None], 1)
    fit = own_scores**_SCORE_POWER * overlaps**_OVERLAP_POWER
    best = fit.topk(min(_CELLS_EACH, fit.shape[2])).indices
    taken = torch.zeros_like(inside).scatter_(2, best, True) & inside
    owners = (overlaps * taken).argmax(1)
    taken &= owners[:, None] == torch.arange(wanted.shape[1], device=owners.device)[:, None]
    fit = fit * taken
    quality = fit / (fit.amax(2, True) + 1e-20) * (overlaps * taken).amax(2, True)
    return Assigned(
        quality.amax(1), wanted.take_along_dim(owners[..., None], 1), classes.gather(1, owners)
    )


def training_loss(
    objectness: Tensor, by_class: Tensor, side_logits: Tensor, grid: Grid, truth: Sequence[Objects]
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


def objectness_term(located: Located, boxes: Tensor) -> Term:
    """For one image, whose `boxes` are all of its objects."""
    quality = _quality(located, boxes)
    return _focal(located.logits, quality, int(quality.count_nonzero()))


def correcting_term(
    located: Located, before: Tensor, threshold: float, boxes: Tensor, own: Tensor, complete: bool
) -> Term:
    """Changes only what the old logits, `before`, get wrong. Elsewhere they are the target.

    The locator has to find those of the `boxes` that are its `own`. If they are `complete`, any
    other detection is false.
    """
    objectness, overlaps = before.sigmoid(), overlap(located.boxes[:, None], boxes)
    found = ((overlaps >= _FOUND_IOU) & (objectness[:, None] >= threshold)).any(0)
    quality = _quality(located._replace(logits=before), boxes[own & ~found])
    kept = (overlaps > _ABOUT_IOU).any(1) | (objectness < threshold / 2) | (not complete)
    wanted = (objectness * kept).maximum(quality)
    term = _focal(located.logits, wanted, int(quality.count_nonzero()))
    return term._replace(total=_CORRECTION_WEIGHT * term.total)


def _quality(located: Located, boxes: Tensor) -> Tensor:
    truth = Objects(boxes, boxes.new_zeros(len(boxes), dtype=torch.long))
    scores = located.logits.sigmoid()[None, :, None]
    return assigned(located.boxes[None], scores, located.grid, [truth]).quality[0]


def _focal(logits: Tensor, wanted: Tensor, targets: int) -> Term:
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return Term((entropy * (logits.sigmoid() - wanted) ** 2).sum(), targets, logits)

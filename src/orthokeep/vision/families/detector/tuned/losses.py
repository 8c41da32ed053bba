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

from orthokeep.vision.families.cells import Grid, Located
from orthokeep.vision.families.detector.geometry import overlap
from orthokeep.vision.families.detector.tuned.pyramid import BINS, boxes_from
from orthokeep.vision.families.types import Objects, Term

_CELLS_EACH = 10  # of an object
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6  # in a cell's fit
_LEAST_REACH = 6.0  # pixels from an object's middle, so that the smallest has a cell too
_SCORE_WEIGHT, _BOX_WEIGHT = 0.5, 5.0
_CORRECTION_WEIGHT = 10.0  # one linear layer can take longer steps than a whole locator
_FOUND_IOU = 0.5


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
    quality = _quality(located, boxes, boxes.new_ones(len(boxes), dtype=torch.bool))
    return _focal(located.logits, quality, int(quality.count_nonzero()))


def correcting_term(
    located: Located, before: Tensor, threshold: float, boxes: Tensor, own: Tensor
) -> Term:
    """Changes only what the old logits, `before`, get wrong. Elsewhere they are the target.

    The locator has to find those of the `boxes` that are its `own`.
    """
    wanted, quality = _corrected(located, before, threshold, boxes, own)
    term = _focal(located.logits, wanted, int(quality.count_nonzero()))
    return term._replace(total=_CORRECTION_WEIGHT * term.total)


def correcting_deltas(
    located: Located,
    before: Tensor,
    threshold: Tensor,
    boxes: Tensor,
    own: Tensor,
) -> Tensor:
    """The gradient of `correcting_term` in the logits, written out so that it exports."""
    wanted, _ = _corrected(located, before, threshold, boxes, own)
    logits, objectness = located.logits, located.logits.sigmoid()
    error, entropy = objectness - wanted, F.softplus(logits) - wanted * logits
    return _CORRECTION_WEIGHT * error * (error**2 + 2 * entropy * objectness * (1 - objectness))


def _corrected(
    located: Located,
    before: Tensor,
    threshold: float | Tensor,
    boxes: Tensor,
    own: Tensor,
) -> tuple[Tensor, Tensor]:
    """The objectness to aim for, and the part of it that comes from missed objects."""
    objectness, overlaps = before.sigmoid(), overlap(located.boxes[:, None], boxes)
    found = ((overlaps >= _FOUND_IOU) & (objectness[:, None] >= threshold)).any(0)
    quality = _quality(located._replace(logits=before), boxes, own & ~found)
    return objectness.maximum(quality), quality


@torch.no_grad()
def _quality(located: Located, boxes: Tensor, counted: Tensor) -> Tensor:
    wanted, counted = F.pad(boxes, (0, 0, 0, 1))[None], F.pad(counted.long(), (0, 1))[None] > 0
    scores = located.logits.sigmoid()[None, None]
    return _assigned(located.boxes[None], scores, located.grid, wanted, counted)[0][0]


def _focal(logits: Tensor, wanted: Tensor, targets: int) -> Term:
    entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return Term((entropy * (logits.sigmoid() - wanted) ** 2).sum(), targets, logits)

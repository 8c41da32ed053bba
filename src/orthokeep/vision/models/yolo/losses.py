"""What the student minimises.

The cells inside an object compete for it. As in task-aligned learning (Feng et al., TOOD, 2021),
those whose score and box are already best win it, and learn to give the quality of their box as
their score.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou, complete_box_iou_loss

from orthokeep.vision.models.pytorch.tensors import Targets
from orthokeep.vision.models.yolo.cells import Cells

# The loss sees every logit raised by this. A view with few objects has few wrong cells to learn
# from, so the scores come out high: this puts Ultralytics' threshold where the loss has 0.4.
MARGIN = 0.7

_WINNERS = (10, 1)  # for each object, in the head with NMS and in the one without
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6.0
_LEAST_REACH = 0.75  # of the finest cell, so that the smallest object has some cell
_CLASS, _BOX, _SIDES = 1.5, 7.5, 1.5  # the weights of the terms
_THINNEST = 0.1  # pixels
_LEAST_KEPT = 0.05  # the lowest of the teacher's scores whose box is held


class TeacherOutputs(NamedTuple):
    """What the teacher, which is the model as it was, says that the student should go on saying."""

    scores: Tensor  # (images, cells, classes)
    sides: Tensor  # as in `Cells`


class _Won(NamedTuple):
    images: Tensor
    cells: Tensor
    classes: Tensor
    scores: Tensor
    boxes: Tensor


def head_loss(
    now: Cells, head: int, objects: Sequence[Targets], kept: TeacherOutputs | None
) -> Tensor:
    """`objects` are those of the first images. `now` has only the classes that are taught."""
    logits = now.logits + MARGIN
    each = [_assigned(now, image, own, _WINNERS[head]) for image, own in enumerate(objects)]
    won = _Won(*map(torch.cat, zip(*each, strict=True)))
    targets = kept.scores.clone() if kept else torch.zeros_like(logits)
    targets[won.images, won.cells, won.classes] = won.scores
    total = _CLASS * F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
    total = total + won.scores @ _box_loss(now, won.images, won.cells, won.boxes)
    weight = won.scores.sum()
    if kept:
        best = kept.scores.amax(2).index_put((won.images, won.cells), weight.new_zeros(()))
        images, cells = (best > _LEAST_KEPT).nonzero().T
        boxes = now._replace(sides=kept.sides).boxes(images, cells)
        total = total + best[images, cells] @ _box_loss(now, images, cells, boxes)
    return total / weight.clamp(min=len(objects))


@torch.no_grad()
def _assigned(now: Cells, image: int, objects: Targets, winners: int) -> _Won:
    truth, classes = objects
    middles, reach = (truth[:, :2] + truth[:, 2:]) / 2, (truth[:, 2:] - truth[:, :2]) / 2
    reach = reach.clamp(min=_LEAST_REACH * now.strides.min())
    inside = ((now.centres - middles[:, None]).abs() < reach[:, None]).all(2)
    (cells,) = inside.any(0).nonzero().T
    if not len(cells):
        return _Won(cells, cells, cells, truth[:0, 0], truth[:0])
    inside = inside[:, cells]  # (objects, cells), as are the following
    overlaps = box_iou(truth, now.boxes(image, cells)).clamp(min=0.01) * inside
    scores = (now.logits[image, cells].T[classes] + MARGIN).sigmoid().clamp(min=1e-6)
    fit = scores**_SCORE_POWER * overlaps**_OVERLAP_POWER
    won = inside & (fit >= fit.topk(min(winners, len(cells))).values[:, -1:])
    # A cell that two objects have won goes to the one that it fits better.
    won &= F.one_hot((overlaps * won).argmax(0), len(truth)).T.bool()
    fit, best = fit * won, (overlaps * won).amax(1, keepdim=True)
    targets = fit / fit.amax(1, keepdim=True).clamp(min=1e-30) * best
    taken, by = won.nonzero().T
    images = torch.full_like(by, image)
    return _Won(images, cells[by], classes[taken], targets[taken, by], truth[taken])


def _box_loss(now: Cells, images: Tensor, cells: Tensor, truth: Tensor) -> Tensor:
    """For each cell: its box's overlap, and each side's distance."""
    sides, centres = now.sides[images, cells].float(), now.centres[cells]
    wanted = torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], 1) / now.strides[cells]
    if (bins := sides.shape[-1]) > 1:  # The two nearest bins share the distance.
        gaps = wanted.clamp(0, bins - 1)[..., None] - torch.arange(bins, device=sides.device)
        errors = -((1 - gaps.abs()).clamp(min=0) * sides.log_softmax(2)).sum(2)
    else:
        errors = (sides[..., 0] - wanted).abs() / wanted.abs().mean(1, keepdim=True).clamp(min=1)
    misplaced: Tensor = complete_box_iou_loss(
        *map(_with_an_area, (now.boxes(images, cells), truth))
    )
    return _BOX * misplaced + _SIDES * errors.mean(1)


def _with_an_area(boxes: Tensor) -> Tensor:
    """YOLO26's distances may be negative, and the loss divides by a box's height."""
    return torch.cat([boxes[:, :2], boxes[:, 2:].maximum(boxes[:, :2] + _THINNEST)], 1)

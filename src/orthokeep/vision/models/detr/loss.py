"""What a lesson minimises for one image.

Each labelled object takes one query, if possible one that the old model left idle or had on that
object. Every other query should answer as it did in the old model, and give no score to a class
that has labels.

They are held by smooth terms only. The gradient of an absolute difference does not shrink as it is
met, so with a hundred queries it drowns that of the few objects.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot, pad, smooth_l1_loss
from torchvision.ops import box_convert, box_iou, generalized_box_iou, generalized_box_iou_loss

from orthokeep.vision.models.detr.network import Queries
from orthokeep.vision.models.pytorch.tensors import Targets, signed_sum

# The weights of the terms. Those for boxes are DETR's own.
_L1, _GIOU, _CLASS = 5.0, 2.0, 6.0
_EARLIER_BOXES, _EARLIER_CLASS = 0.5, 0.1  # of those, for each earlier layer's answer to an object
_KEPT_BOXES, _SLACK = 1.0, 0.1  # and the drift, in a box's sides, up to which it is squared
_PROBED_BOXES = 6.0

_FAVOURITE = 0.3  # makes an object stay with the query that has begun to learn it
_BUSY = 1.0  # the cost of taking a query with which the old model detects something
_LEAST_TARGET = 0.25  # an object's score should rise from this to 1 with the fit of its box
_SMALLEST_SIDE = 0.05  # a box's drift is measured against its side plus this share of the image
_SAME_IOU = 0.6
_CANDIDATES = 3  # that the encoder should select for each object


class Wanted(NamedTuple):
    """What the old model says that each query should answer."""

    scores: Tensor  # (queries, classes)
    boxes: Tensor


def scores_of(logits: Tensor, *, softmax: bool) -> Tensor:
    return logits.softmax(1)[:, :-1] if softmax else logits.sigmoid()


def wanted_of(
    now: Queries, old: Queries, unlabelled: Collection[int], settled: Tensor, *, softmax: bool
) -> Wanted:
    """A query should show no old class if it was not selected, or boxed what is now `settled`."""
    found, rows = (now.places[:, None] == old.places).max(1)
    held = found & ~(box_iou(corners(old.boxes[rows]), corners(settled)) > _SAME_IOU).any(1)
    kept = list(unlabelled)
    scores = torch.zeros_like(scores_of(now.logits, softmax=softmax))
    scores[:, kept] = scores_of(old.logits, softmax=softmax)[rows][:, kept] * held[:, None]
    return Wanted(scores, old.boxes[rows].where(found[:, None], now.boxes.detach()))


def image_loss(
    now: Queries, objects: Targets, wanted: Wanted | None = None, *, softmax: bool
) -> tuple[Tensor, Tensor]:
    """The loss of the boxes and that of the classes. Without `wanted`, all is labelled."""
    scores = scores_of(now.logits.detach(), softmax=softmax)
    targets, old_boxes = wanted or (torch.zeros_like(scores), now.boxes.detach())
    busy = targets.sum(1) if softmax else targets.amax(1)
    own = scores[:, objects.classes]
    cost = _BUSY * busy[:, None] - own - _FAVOURITE * own.clamp(min=1e-8).log()
    queries, taken = _matched(cost + _box_cost(now.boxes, objects.boxes))

    truth, classes = objects.boxes[taken], objects.classes[taken]
    free = torch.ones_like(busy).index_fill(0, queries, 0)

    labels = one_hot(classes, scores.shape[1]).to(scores)
    fit = box_iou(corners(now.boxes[queries].detach()), corners(truth)).diagonal()[:, None]
    graded = targets.index_copy(0, queries, labels * (_LEAST_TARGET + (1 - _LEAST_TARGET) * fit))
    errors = _cross_entropy(now.logits, graded, softmax=softmax)
    classification = _CLASS * errors[queries].sum() + free @ errors
    if now.candidates:
        classification = classification + _selection_loss(now.candidates, objects)

    moved = _in_sides(now.boxes - old_boxes, old_boxes)
    drift = smooth_l1_loss(moved, torch.zeros_like(moved), reduction="none", beta=_SLACK).sum(1)
    held = _KEPT_BOXES * (free * busy**2) @ drift
    localisation = _box_loss(now.boxes[queries], truth) + held

    # Without these, a query takes too many steps to learn where it must look for a small object.
    for early in now.earlier:
        errors = _cross_entropy(early.logits[queries], labels, softmax=softmax)
        classification = classification + _EARLIER_CLASS * _CLASS * errors.sum()
        localisation = localisation + _EARLIER_BOXES * _box_loss(early.boxes[queries], truth)
    return localisation, classification


def output_probe(now: Queries, *, softmax: bool) -> Tensor:
    """A sum with random signs of all the outputs, each weighted by how much a change would show."""
    logits, scores = now.logits, scores_of(now.logits.detach(), softmax=softmax)
    if softmax:
        shares = logits.detach().softmax(1)
        classes = (logits - (shares * logits).sum(1, keepdim=True)) * shares.sqrt()
    else:
        classes = logits * (scores * (1 - scores)).sqrt()
    boxes = _PROBED_BOXES * scores.amax(1, keepdim=True) * _in_sides(now.boxes, now.boxes.detach())
    selected = [now.candidates.logits[now.places]] if now.candidates else []
    return signed_sum(torch.cat([classes, boxes, *selected], 1))


def corners(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "cxcywh", "xyxy")


def _box_loss(boxes: Tensor, truth: Tensor) -> Tensor:
    overlap: Tensor = generalized_box_iou_loss(corners(boxes), corners(truth), "sum")
    return _L1 * (boxes - truth).abs().sum() + _GIOU * overlap


def _selection_loss(candidates: Queries, objects: Targets) -> Tensor:
    """The encoder must select candidates that fit an object, or no query will be near it."""
    cost = _box_cost(candidates.boxes, objects.boxes)
    best = cost.topk(min(_CANDIDATES, len(cost)), 0, largest=False).indices
    targets = torch.zeros_like(candidates.logits)
    targets[best, objects.classes] = 1
    return _cross_entropy(candidates.logits, targets, softmax=False).sum() / _CANDIDATES


def _cross_entropy(logits: Tensor, targets: Tensor, *, softmax: bool) -> Tensor:
    if not softmax:
        return binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
    targets = pad(targets, (0, 1))
    targets[:, -1] = 1 - targets.sum(1)
    return -(targets * logits.log_softmax(1)).sum(1)


@torch.no_grad()
def _box_cost(boxes: Tensor, truth: Tensor) -> Tensor:
    overlap = generalized_box_iou(corners(boxes), corners(truth))
    return _L1 * torch.cdist(boxes, truth, p=1) - _GIOU * overlap


def _matched(cost: Tensor) -> tuple[Tensor, Tensor]:
    """A loss that is not finite is reported later, so the matching must get through it."""
    from scipy.optimize import linear_sum_assignment

    queries, objects = linear_sum_assignment(cost.nan_to_num(0, 0, 0).cpu().numpy())
    return torch.tensor(queries, device=cost.device), torch.tensor(objects, device=cost.device)


def _in_sides(change: Tensor, boxes: Tensor) -> Tensor:
    return change / (boxes[:, 2:].repeat(1, 2) + _SMALLEST_SIDE)

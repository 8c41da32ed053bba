"""Teaching the branch where the labelled objects are.

On every level, the 3×3 cells around an object's centre compete for it. As in task-aligned learning
(Feng et al., TOOD, 2021), those whose score and box are already best win it, and learn to give the
quality of their box as their score.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import complete_box_iou_loss

from orthokeep.vision.families.types import Objects
from orthokeep.vision.families.yolo import boxes as box_branch
from orthokeep.vision.families.yolo.branch import Output
from orthokeep.vision.families.yolo.checkpoint import Network, heads

_WINNERS = (10, 1)  # for each object, in the head with NMS and in the one without
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6.0
_BOX_WEIGHT = 5.0


class Patches(NamedTuple):
    """The 5×5 cells around each object of one image, on one level."""

    cells: Tensor  # (objects, 5, 5): indices into the flattened map
    on_map: Tensor  # (objects, 1, 5, 5)
    centres: Tensor  # (objects, 3, 3, 2), of the cells in the middle
    may_win: Tensor  # (objects, 3, 3)
    before: Tensor  # (objects, heads, channels, 5, 5): the box branch's first convolution there


@torch.no_grad()
def patches_around(network: Network, level: int, maps: Tensor, boxes: Tensor) -> Patches:
    height, width = maps.shape[2:]
    boxes = boxes / network.stride[level]
    middles, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    around = middles.long()[..., None] + torch.arange(-2, 3, device=boxes.device)
    columns, rows = around[:, 0, None, :], around[:, 1, :, None]
    on_map = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    cells = rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1)
    centres = box_branch.centres(rows, columns)[:, 1:-1, 1:-1]
    # An object that is smaller than a cell of the finest level must still have some cell.
    reach = (sizes / 2).clamp(min=0.5 if level == 0 else 0)[:, None, None]
    inside = ((centres - middles[:, None, None]).abs() <= reach).all(-1)
    before = [_at(head.boxes[level][0].conv(maps), cells) for head in heads(network)]
    may_win = inside & on_map[:, 1:-1, 1:-1]
    return Patches(cells, on_map[:, None], centres, may_win, torch.stack(before, 1))


class Shown(NamedTuple):
    """The images of one shape in a step, which go through the branch together."""

    objects: Objects  # in the input's pixels, with indices among the added classes
    patches: list[Patches]  # for each level, as are the outputs
    outputs: list[Output]


def joined(images: Sequence[Patches], cells_each: int = 0) -> Patches:
    """With the cells numbered on from one image to the next."""
    moved = [one._replace(cells=one.cells + n * cells_each) for n, one in enumerate(images)]
    return Patches(*map(torch.cat, zip(*moved, strict=True)))


def object_loss(network: Network, images: Sequence[Shown]) -> tuple[Tensor, Tensor]:
    """What the objects add to a loss that takes every cell for background, and their weight.

    The cross-entropy of a logit z with a target t is softplus(z) - t·z, so that is -t·z here.
    """
    each = [_head_loss(network, head, images) for head in range(len(heads(network)))]
    loss, weight = (torch.stack(parts).sum() for parts in zip(*each, strict=True))
    return loss, weight


def _head_loss(network: Network, head: int, images: Sequence[Shown]) -> tuple[Tensor, Tensor]:
    truth = torch.cat([image.objects.boxes for image in images])
    levels = [_candidates(network, head, level, images) for level in range(len(network.stride))]
    boxes, logits, may_win, places = (
        torch.cat([part.flatten(1, 2) for part in parts], 1) for parts in zip(*levels, strict=True)
    )
    truth = truth[:, None].expand_as(boxes)
    with torch.no_grad():
        overlaps = _overlaps(boxes, truth).clamp(min=0.01) * may_win
        fit = logits.sigmoid().clamp(min=1e-6) ** _SCORE_POWER * overlaps**_OVERLAP_POWER
        fit = fit * (fit >= fit.topk(_WINNERS[head]).values[:, -1:])
        best = (overlaps * (fit > 0)).amax(1, keepdim=True)
        targets = fit / fit.amax(1, keepdim=True).clamp(min=1e-30) * best
        # A cell that two objects of one class have won goes to the one that it fits better.
        distinct, place = places.unique(return_inverse=True)
        highest = targets.new_zeros(len(distinct))
        highest.scatter_reduce_(0, place.flatten(), targets.flatten(), "amax")
        targets = targets * (targets == highest[place])
    won = targets > 0
    misplaced = complete_box_iou_loss(boxes[won], truth[won])
    return (targets[won] * (_BOX_WEIGHT * misplaced - logits[won])).sum(), targets.sum()


def _candidates(
    network: Network, head: int, level: int, images: Sequence[Shown]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For (objects, 3, 3) cells: box, logit, whether it may win, and a number for that logit."""
    steering, logits, places = [], [], []
    for number, image in enumerate(images):
        cells, output = image.patches[level].cells, image.outputs[level]
        steering.append(_at(output.steering[head], cells))
        scores = output.logits[head].movedim(1, -1)
        own = cells[:, 1:-1, 1:-1] * scores.shape[-1] + image.objects.classes[:, None, None]
        logits.append(scores.flatten()[own])
        places.append((own * len(images) + number) * len(network.stride) + level)
    every = joined([image.patches[level] for image in images])
    layers = heads(network)[head].boxes[level]
    raw = box_branch.patches(layers, every.before[:, head], torch.cat(steering), every.on_map)
    boxes = box_branch.decoded(raw, every.centres, float(network.stride[level]))
    return boxes, torch.cat(logits), every.may_win, torch.cat(places)


def _at(maps: Tensor, cells: Tensor) -> Tensor:
    """From (images, channels, height, width) to (objects, channels, 5, 5)."""
    return maps.movedim(1, -1).flatten(0, 2)[cells].movedim(-1, 1)


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The intersection over union of each box with its counterpart."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).clamp(min=0).prod(-1)

    (a, b), (c, d) = first.chunk(2, -1), second.chunk(2, -1)
    shared = area(a.maximum(c), b.minimum(d))
    return shared / (area(a, b) + area(c, d) - shared + 1e-9)

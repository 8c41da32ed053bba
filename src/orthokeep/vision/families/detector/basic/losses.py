"""What the locator is trained on, and what its memory is asked to keep still."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import generalized_box_iou_loss

from orthokeep.vision.families.cells import on_their_levels
from orthokeep.vision.families.detector.basic.locator import Cells
from orthokeep.vision.families.types import Objects, Term

# An object belongs to the levels on which it is this many cells across. The ranges of
# neighbouring levels overlap, so that no object depends on a sharp guess of its size.
_SIZES_IN_CELLS = (2.5, 6.5)
_RADIUS_IN_CELLS = 1.25
_BOX_WEIGHT = 2.0


def weighted_outputs(cells: Cells, boxes: Tensor) -> Tensor:
    """One image's outputs, each times the root of the loss's curvature in it."""
    with torch.no_grad():
        p = cells.objectness[0].sigmoid()
        positive = (owners_of(cells, boxes) >= 0).float()
        curvature = torch.stack([p * (1 - p), *[positive / 4] * 4], 1)
    return (cells.outputs[0] * curvature.sqrt()).flatten()


def owners_of(cells: Cells, boxes: Tensor) -> Tensor:
    """For each cell, the index of the box that it must predict, or −1."""
    if not len(boxes):
        return torch.full_like(cells.strides, -1, dtype=torch.long)
    strides = cells.strides[:, None]
    fits = on_their_levels(cells.strides, boxes, _SIZES_IN_CELLS)
    offsets = (cells.centres[:, None] - (boxes[:, :2] + boxes[:, 2:]) / 2).abs()
    inside = (offsets <= ((boxes[:, 2:] - boxes[:, :2]) / 2).maximum(strides[..., None] / 2)).all(2)
    distances = offsets.norm(dim=2) / strides
    distances[~(fits & inside)] = torch.inf
    nearest, owners = distances.min(1)
    return owners.where(nearest <= _RADIUS_IN_CELLS, -1)


def locating_loss(cells: Cells, truth: Sequence[Objects]) -> Term:
    owners = torch.stack([owners_of(cells, objects.boxes) for objects in truth])
    wanted = [objects.boxes[own[own >= 0]] for objects, own in zip(truth, owners, strict=True)]
    return locating_term(cells, owners >= 0, torch.cat(wanted))


def locating_term(
    cells: Cells, positive: Tensor, wanted: Tensor, elsewhere: Tensor | float = 0.0
) -> Term:
    """Generalised IoU for the boxes, and a focal loss that pulls objectness toward that IoU.

    The `positive` cells must give the `wanted` boxes, and the others the objectness `elsewhere`.
    """
    misfit = generalized_box_iou_loss(cells.boxes()[positive], wanted)
    quality = torch.zeros_like(cells.objectness) + elsewhere
    quality[positive] = (1 - misfit.detach()).clamp(min=0.1)
    entropy = F.binary_cross_entropy_with_logits(cells.objectness, quality, reduction="none")
    focal = entropy * (cells.objectness.sigmoid() - quality) ** 2
    return Term(focal.sum() + _BOX_WEIGHT * misfit.sum(), len(misfit), cells.outputs)

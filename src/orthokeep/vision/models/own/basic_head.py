"""The basic detector's box head, which finds objects of any class, and its loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from orthokeep.vision.models.cells import STRIDES, on_their_levels
from orthokeep.vision.models.pytorch.geometry import grid_of
from orthokeep.vision.models.pytorch.tensors import Targets, Term

_WIDTH = 64

# An object belongs to the levels on which it is this many cells across. The ranges of
# neighbouring levels overlap, so that no object depends on a sharp guess of its size.
_SIZES_IN_CELLS = (2.5, 6.5)
_RADIUS_IN_CELLS = 1.25
_BOX_WEIGHT = 2.0


class Cells(NamedTuple):
    """What the box head says at each cell of the feature maps, all levels in a row."""

    outputs: Tensor  # (images, cells, 5): objectness logit, log distance to the box's four sides
    centres: Tensor  # (cells, 2): x, y
    strides: Tensor  # (cells,)

    @property
    def objectness(self) -> Tensor:
        return self.outputs[..., 0]

    def boxes(self) -> Tensor:
        reach = 2 * self.strides[:, None] * self.outputs[..., 1:].clamp(max=5).exp()
        return torch.cat([self.centres - reach[..., :2], self.centres + reach[..., 2:]], -1)


class BoxHead(nn.Module):
    """A feature pyramid under one anchor-free tower, which every level shares."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(count, _WIDTH, 1) for count in channels)
        self.tower = nn.Sequential(
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.ReLU(),
        )
        self.output = nn.Conv2d(_WIDTH, 5, 1)
        self.output.bias = nn.Parameter(torch.tensor([-4.0, 0, 0, 0, 0]))  # objects are rare

    def forward(self, features: Sequence[Tensor]) -> Cells:
        outputs, coarser = [], None
        for level in reversed(range(len(STRIDES))):
            x = self.laterals[level](features[level])
            if coarser is not None:
                x = x + F.interpolate(coarser, scale_factor=2)
            coarser = x
            x = F.layer_norm(x.movedim(1, 3), [_WIDTH]).movedim(3, 1)
            outputs.append(self.output(self.tower(x)).flatten(2).transpose(1, 2).float())
        return Cells(torch.cat(outputs, 1), *grid_of(features[::-1], STRIDES[::-1]))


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


def localisation_loss(cells: Cells, truth: Sequence[Targets]) -> Term:
    """Generalised IoU for the boxes, and a focal loss that pulls objectness toward that IoU."""
    owners = torch.stack([owners_of(cells, objects.boxes) for objects in truth])
    wanted = [objects.boxes[own[own >= 0]] for objects, own in zip(truth, owners, strict=True)]
    misfit = generalized_box_iou_loss(cells.boxes()[owners >= 0], torch.cat(wanted))
    quality = torch.zeros_like(cells.objectness)
    quality[owners >= 0] = (1 - misfit.detach()).clamp(min=0.1)
    entropy = F.binary_cross_entropy_with_logits(cells.objectness, quality, reduction="none")
    focal = entropy * (cells.objectness.sigmoid() - quality) ** 2
    return Term(focal.sum() + _BOX_WEIGHT * misfit.sum(), len(misfit), cells.outputs)

"""What the detector is trained on, and what its memory is asked to keep still."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_area, generalized_box_iou_loss

from orthokeep.vision.backbones import STRIDES
from orthokeep.vision.data import Sample
from orthokeep.vision.detector import Cells, Detector, Objects
from orthokeep.vision.features import view_features
from orthokeep.vision.views import view_of

# An object belongs to the levels on which it is this many cells across. The ranges of
# neighbouring levels overlap, so that no object depends on a sharp guess of its size.
_SIZES_IN_CELLS = (2.5, 6.5)
_RADIUS_IN_CELLS = 1.25
_BOX_WEIGHT = 2.0
_JITTER = 0.1


class Term(NamedTuple):
    """One part of the loss."""

    total: Tensor
    targets: int  # how many it sums over
    outputs: Tensor  # of the network, from which it was computed

    def mean(self) -> Tensor:
        return self.total / max(self.targets, 1)


class Loss(NamedTuple):
    locating: Term
    naming: Term | None = None  # None where the classifier is solved

    def mean(self) -> Tensor:
        return self.locating.mean() + (self.naming.mean() if self.naming else 0)


def detection_loss(
    detector: Detector, features: Sequence[Tensor], truth: Sequence[Objects], smoothing: float = 0.0
) -> Loss:
    cells = detector.locator(features)
    logits = detector.classify(features, [jittered(objects.boxes) for objects in truth])
    classes = torch.cat([objects.classes for objects in truth])
    naming = F.cross_entropy(logits, classes, reduction="sum", label_smoothing=smoothing)
    return Loss(_locating_loss(cells, truth), Term(naming, len(classes), logits))


def image_loss(detector: Detector, sample: Sample) -> Loss:
    view = view_of(detector, sample)
    return detection_loss(detector, view_features(detector, [view]), [view.objects(detector)])


def output_probe(detector: Detector, features: Sequence[Tensor], objects: Objects) -> Tensor:
    """For one image, a random signed sum of the outputs that matter.

    Its gradient is a Gauss-Newton column. Unlike the loss's gradient, it does not vanish on the
    images that the detector gets right, which are the ones to keep.
    """
    cells = detector.locator(features)
    with torch.no_grad():
        p = cells.objectness[0].sigmoid()
        positive = (owners_of(cells, objects.boxes) >= 0).float()
        curvature = torch.stack([p * (1 - p), *[positive / 4] * 4], 1)
    logits = detector.classify(features, [jittered(objects.boxes)])
    outputs = torch.cat([(cells.outputs[0] * curvature.sqrt()).flatten(), logits.flatten()])
    return (outputs * torch.randn_like(outputs).sign()).sum()[None]


def jittered(boxes: Tensor) -> Tensor:
    """The classifier will be given the locator's boxes, which are a little off."""
    sizes = (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2)
    return boxes + _JITTER * sizes * (2 * torch.rand_like(boxes) - 1)


def owners_of(cells: Cells, boxes: Tensor) -> Tensor:
    """For each cell, the index of the box that it must predict, or −1."""
    if not len(boxes):
        return torch.full_like(cells.strides, -1, dtype=torch.long)
    strides = cells.strides[:, None]
    across = box_area(boxes).sqrt() / strides  # (cells, boxes)
    fits = ((across >= _SIZES_IN_CELLS[0]) | (strides == STRIDES[0])) & (
        (across < _SIZES_IN_CELLS[1]) | (strides == STRIDES[-1])
    )
    offsets = (cells.centres[:, None] - (boxes[:, :2] + boxes[:, 2:]) / 2).abs()
    inside = (offsets <= ((boxes[:, 2:] - boxes[:, :2]) / 2).maximum(strides[..., None] / 2)).all(2)
    distances = offsets.norm(dim=2) / strides
    distances[~(fits & inside)] = torch.inf
    nearest, owners = distances.min(1)
    return owners.where(nearest <= _RADIUS_IN_CELLS, -1)


def _locating_loss(cells: Cells, truth: Sequence[Objects]) -> Term:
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

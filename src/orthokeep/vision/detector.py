"""The detector: find objects of any class, then name each from the features inside its box.

Keeping the two apart is what makes a new class cheap. The locator mostly finds the new objects
already, and naming them is one linear layer, which can be solved from class statistics.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms

from orthokeep.vision.backbones import STRIDES, Backbone

_WIDTH = 64
_FAINTEST = 0.02  # objectness below which a cell proposes nothing
_MOST_PROPOSALS = 1000
_MOST_DETECTIONS = 300
_SAME_OBJECT_IOU = 0.5
_NEW_CLASS_HANDICAP = 4.0


class Objects(NamedTuple):
    boxes: Tensor  # (objects, 4): x0, y0, x1, y1
    classes: Tensor  # (objects,): indices into the detector's classes


class Detections(NamedTuple):
    boxes: Tensor
    classes: Tensor
    scores: Tensor

    def above(self, threshold: float) -> "Detections":
        return Detections(*(part[self.scores >= threshold] for part in self))


class Cells(NamedTuple):
    """What the locator says at each cell of the feature maps, all levels in a row."""

    outputs: Tensor  # (images, cells, 5): objectness logit, log distance to the box's four sides
    centres: Tensor  # (cells, 2): x, y
    strides: Tensor  # (cells,)

    @property
    def objectness(self) -> Tensor:
        return self.outputs[..., 0]

    def boxes(self) -> Tensor:
        reach = 2 * self.strides[:, None] * self.outputs[..., 1:].clamp(max=5).exp()
        return torch.cat([self.centres - reach[..., :2], self.centres + reach[..., 2:]], -1)


def _centres(count: int, stride: int, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) + 0.5) * stride


class Locator(nn.Module):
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
        outputs, centres, strides, coarser = [], [], [], None
        for level in reversed(range(len(STRIDES))):
            x = self.laterals[level](features[level])
            if coarser is not None:
                x = x + F.interpolate(coarser, scale_factor=2)
            coarser = x
            x = F.layer_norm(x.movedim(1, -1), [_WIDTH]).movedim(-1, 1)
            outputs.append(self.output(self.tower(x)).flatten(2).mT.float())
            ys, xs = (_centres(count, STRIDES[level], x.device) for count in x.shape[2:])
            centres.append(torch.cartesian_prod(ys, xs).flip(1))
            strides.append(torch.full_like(centres[-1][:, 0], STRIDES[level]))
        return Cells(torch.cat(outputs, 1), torch.cat(centres), torch.cat(strides))


def _pool(level: Tensor, stride: int, boxes: Tensor) -> Tensor:
    """Average a (channels, height, width) map over each box, most heavily at its middle."""
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2
    spreads = ((boxes[:, 2:] - boxes[:, :2]) / 4).clamp(min=stride / 3)

    def weights(axis: int, count: int) -> Tensor:
        offsets = _centres(count, stride, boxes.device) - middles[:, axis, None]
        bell = (-0.5 * (offsets / spreads[:, axis, None]) ** 2).softmax(1)
        return F.threshold(bell, 1e-8, 0)  # its tails are subnormal, and slow on some CPUs

    window = weights(1, level.shape[1])[:, :, None] * weights(0, level.shape[2])[:, None]
    return F.layer_norm(window.flatten(1) @ level.flatten(1).T, level.shape[:1])


def pooled(features: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
    """The classifier's input for the boxes of every image."""
    levels = [
        torch.cat([_pool(one, stride, own) for one, own in zip(maps, boxes, strict=True)])
        for maps, stride in zip(features, STRIDES, strict=True)
    ]
    return torch.cat(levels, 1)


class Detector(nn.Module):
    def __init__(self, backbone: Backbone, classes: Sequence[str], image_size: int) -> None:
        super().__init__()
        self.classes = list(classes)
        self.image_size = image_size  # of the longer side, in pixels
        self.threshold = 0.5
        self.backbone = backbone
        self.locator = Locator(backbone.channels)
        self.classifier = nn.Linear(sum(backbone.channels), len(classes))
        self.to(memory_format=torch.channels_last)
        self.eval()  # only the training loop uses batch statistics

    @property
    def device(self) -> torch.device:
        return self.classifier.weight.device

    def copy(self) -> "Detector":
        """A detector that can learn by itself. A frozen backbone is shared."""
        return deepcopy(self, {id(self.backbone): self.backbone} if self.backbone.frozen else {})

    def classify(self, features: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """Class logits for the boxes of every image, in one (boxes, classes) tensor."""
        return self.classifier(pooled(features, boxes)).float()

    @torch.no_grad()
    def detect(self, features: Sequence[Tensor]) -> Detections:
        """Everything in one image that might be an object, the surest first."""
        cells = self.locator(features)
        objectness, chosen = cells.objectness[0].sigmoid().sort(descending=True)
        count = min(int((objectness > _FAINTEST).sum()), _MOST_PROPOSALS)
        boxes, objectness = cells.boxes()[0, chosen[:count]], objectness[:count]
        kept = nms(boxes, objectness, _SAME_OBJECT_IOU)[:_MOST_DETECTIONS]
        probability, classes = self.classify(features, [boxes[kept]]).softmax(1).max(1)
        # The root keeps a new class's share of the probability from pushing objects below the
        # threshold, which was chosen before that class existed.
        scores, order = (objectness[kept] * probability.sqrt()).sort(descending=True)
        return Detections(boxes[kept][order], classes[order], scores)

    @torch.no_grad()
    def add_classes(self, names: Sequence[str]) -> None:
        """Give each an output that starts below the average class, and so wins nowhere."""
        layer = self.classifier
        weight = layer.weight.mean(0).expand(len(names), -1)
        bias = (layer.bias.mean() - _NEW_CLASS_HANDICAP).expand(len(names))
        layer.weight = nn.Parameter(torch.cat([layer.weight, weight]))
        layer.bias = nn.Parameter(torch.cat([layer.bias, bias]))
        self.classes += names
        layer.out_features = len(self.classes)

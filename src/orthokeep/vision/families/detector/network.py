"""Our detector's network: find objects of any class, then classify each from inside its box.

Keeping the two apart is what makes a new class cheap. The locator mostly finds the new objects
already, and the class head is one linear layer, which can be solved from class statistics.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms

from orthokeep.vision.families.detector.backbones import STRIDES, Backbone
from orthokeep.vision.families.detector.locator import Locator, cell_centres
from orthokeep.vision.families.types import Detections

_FAINTEST = 0.02  # objectness below which a cell proposes nothing
MOST_PROPOSALS = 1000
MOST_DETECTIONS = 300
SAME_OBJECT_IOU = 0.5


def _pool(level: Tensor, stride: int, boxes: Tensor) -> Tensor:
    """Average a (channels, height, width) map over each box, most heavily at its middle."""
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2
    spreads = ((boxes[:, 2:] - boxes[:, :2]) / 4).clamp(min=stride / 3)

    def weights(axis: int, count: int) -> Tensor:
        offsets = cell_centres(count, stride, boxes.device) - middles[:, axis, None]
        bell = (-0.5 * (offsets / spreads[:, axis, None]) ** 2).softmax(1)
        return bell * (bell > 1e-8)  # its tails are subnormal, and slow on some CPUs

    window = weights(1, level.shape[1])[:, :, None] * weights(0, level.shape[2])[:, None]
    return F.layer_norm(window.flatten(1) @ level.flatten(1).T, [int(level.shape[0])])


def pooled(features: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
    """The class head's input for the boxes of every image."""
    levels = [
        torch.cat([_pool(one, stride, own) for one, own in zip(maps, boxes, strict=True)])
        for maps, stride in zip(features, STRIDES, strict=True)
    ]
    return torch.cat(levels, 1)


class Network(nn.Module):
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

    def classify(self, features: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """Class logits for the boxes of every image, in one (boxes, classes) tensor."""
        return self.classifier(pooled(features, boxes)).float()

    @torch.no_grad()
    def detect(self, inputs: Sequence[Tensor]) -> Detections:
        """Everything in one image that might be an object, the surest first."""
        cells = self.locator(inputs)
        objectness, chosen = cells.objectness[0].sigmoid().sort(descending=True)
        count = min(int((objectness > _FAINTEST).sum()), MOST_PROPOSALS)
        boxes, objectness = cells.boxes()[0, chosen[:count]], objectness[:count]
        kept = nms(boxes, objectness, SAME_OBJECT_IOU)[:MOST_DETECTIONS]
        probability, classes = self.classify(inputs, [boxes[kept]]).softmax(1).max(1)
        # The root keeps a new class's share of the probability from pushing objects below the
        # threshold, which was chosen before that class existed.
        scores, order = (objectness[kept] * probability.sqrt()).sort(descending=True)
        return Detections(boxes[kept][order], classes[order], scores)

"""The detector: find objects of any class, then name each from the features inside its box.

Keeping the two apart is what makes a new class cheap. The locator mostly finds the new objects
already, and naming them is one linear layer, which can be solved from class statistics.
"""

from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms

from orthokeep.vision.families.adapter import Detections, Loss, Objects, Solvable, Term, signed_sum
from orthokeep.vision.families.detector.backbones import STRIDES, Backbone
from orthokeep.vision.families.detector.correction import correcting_term
from orthokeep.vision.families.detector.locator import Locator, cell_centres
from orthokeep.vision.families.detector.losses import jittered, locating_loss, weighted_outputs

_FAINTEST = 0.02  # objectness below which a cell proposes nothing
MOST_PROPOSALS = 1000
MOST_DETECTIONS = 300
SAME_OBJECT_IOU = 0.5
_LEAST_CELLS = 2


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
    """The classifier's input for the boxes of every image."""
    levels = [
        torch.cat([_pool(one, stride, own) for one, own in zip(maps, boxes, strict=True)])
        for maps, stride in zip(features, STRIDES, strict=True)
    ]
    return torch.cat(levels, 1)


class Detector(nn.Module, Solvable):
    """It is its own adapter."""

    _stride = STRIDES[-1]
    _mirrors = (0, 1)  # which suits a camera that looks down
    _stepped_views = 1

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
    def model(self) -> nn.Module:  # type: ignore[override]
        return self

    def class_layers(self) -> list[nn.Linear]:
        return [self.classifier]

    def learning(self) -> list[nn.Module]:
        return [self.locator, self.classifier] if self.backbone.frozen else [self]

    def prepare(self, images: Tensor) -> list[Tensor]:
        return self.backbone(images)

    def copy(self) -> "Detector":
        """A detector that can learn by itself. A frozen backbone is shared."""
        return deepcopy(self, {id(self.backbone): self.backbone} if self.backbone.frozen else {})

    def classify(self, features: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """Class logits for the boxes of every image, in one (boxes, classes) tensor."""
        return self.classifier(pooled(features, boxes)).float()

    def loss(
        self, inputs: Sequence[Tensor], boxes: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        locating, naming = (t.mean() for t in self._terms(inputs, Objects(boxes, classes)) if t)
        return locating, naming

    def batch_loss(
        self, features: Sequence[Tensor], truth: Sequence[Objects], smoothing: float = 0.0
    ) -> Loss:
        cells = self.locator(features)
        logits = self.classify(features, [jittered(objects.boxes) for objects in truth])
        classes = torch.cat([objects.classes for objects in truth])
        naming = F.cross_entropy(logits, classes, reduction="sum", label_smoothing=smoothing)
        return Loss(locating_loss(cells, truth), Term(naming, len(classes), logits))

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

    @property
    def _frozen_name(self) -> str | None:
        return self.backbone.name if self.backbone.frozen else None

    def _longer_side(self, size: tuple[int, int]) -> int:
        return self.image_size

    def _terms(self, inputs: Sequence[Tensor], objects: Objects) -> Loss:
        return self.batch_loss(inputs, [objects])

    def _probe(self, inputs: Sequence[Tensor], objects: Objects) -> Tensor:
        located = weighted_outputs(self.locator(inputs), objects.boxes)
        logits = self.classify(inputs, [jittered(objects.boxes)])
        return signed_sum(torch.cat([located, logits.flatten()]))

    def _described(
        self, inputs: Sequence[Tensor], boxes: Sequence[Tensor], *, exactly: bool = False
    ) -> Tensor:
        return pooled(inputs, boxes if exactly else [*map(jittered, boxes)])

    def _useful_features(self, across: float) -> int:
        """Small objects are named without the coarsest level, which shows their neighbours."""
        channels = self.backbone.channels
        return sum(channels if across >= _LEAST_CELLS * STRIDES[-1] else channels[:-1])

    def _correction(
        self, inputs: Sequence[Tensor], old: "Detector", boxes: Tensor, complete: bool
    ) -> Loss:
        with torch.no_grad():
            before = old.locator(inputs)
        return Loss(correcting_term(self.locator(inputs), before, old.threshold, boxes, complete))

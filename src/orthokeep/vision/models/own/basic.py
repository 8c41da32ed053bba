"""The paper's kind of detector: a plain backbone under a small box head and a class head."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms
from typing_extensions import Self

from orthokeep.io.tensorfile import Section
from orthokeep.vision.models.cells import MIN_OBJECTNESS, STRIDES
from orthokeep.vision.models.own.backbones import Backbone, make_backbone
from orthokeep.vision.models.own.basic_head import (
    BoxHead,
    localisation_loss,
    weighted_outputs,
)
from orthokeep.vision.models.own.common import Header, OwnDetector
from orthokeep.vision.models.own.export import MOST_DETECTIONS, MOST_PROPOSALS
from orthokeep.vision.models.pytorch.adapter import load_weights
from orthokeep.vision.models.pytorch.class_rows import pooled_by_class
from orthokeep.vision.models.pytorch.pooling import jittered
from orthokeep.vision.models.pytorch.tensors import Loss, Targets, Term, signed_sum
from orthokeep.vision.models.registry import register
from orthokeep.vision.models.settings import Traits

_LEAST_CELLS = 2


@register
class BasicDetector(OwnDetector):
    """A pretrained backbone is frozen. One that started from random weights goes on learning."""

    traits = Traits(background=0, stride=STRIDES[-1], mirrors=(0, 1))
    same_object_iou = 0.5

    def __init__(self, backbone: Backbone, classes: Sequence[str], image_size: int) -> None:
        super().__init__(backbone, classes, image_size)
        self.locator = BoxHead(backbone.channels)
        self.classifier = nn.Linear(sum(backbone.channels), len(classes))
        self.to(memory_format=torch.channels_last)
        self.eval()  # only the training loop uses batch statistics

    def learning(self) -> list[nn.Module]:
        return [self.locator, self.classifier] if self.frozen_key else [self]

    @property
    def frozen_key(self) -> str | None:
        return self.backbone.name if self.backbone.pretrained else None

    def prepare(self, images: Tensor) -> list[Tensor]:
        return self.backbone(images)

    def copy(self) -> "BasicDetector":
        """A detector that can learn by itself. A frozen backbone is shared."""
        return deepcopy(self, {id(self.backbone): self.backbone} if self.frozen_key else {})

    def class_head_maps(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[int]]:
        return inputs, STRIDES

    @torch.no_grad()
    def detect(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Everything in one image that might be an object, the surest first."""
        cells = self.locator(inputs)
        objectness, chosen = cells.objectness[0].sigmoid().sort(descending=True)
        count = min(int((objectness > MIN_OBJECTNESS).sum()), MOST_PROPOSALS)
        boxes, objectness = cells.boxes()[0, chosen[:count]], objectness[:count]
        kept = nms(boxes, objectness, self.same_object_iou)[:MOST_DETECTIONS]
        probability, classes = self._probabilities(inputs, boxes[kept]).max(1)
        scores, order = (objectness[kept] * probability.sqrt()).sort(descending=True)
        return boxes[kept][order], classes[order], scores

    def fixed_proposals(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        cells = self.locator(inputs)
        padded = F.pad(cells.objectness[0].sigmoid(), (0, MOST_PROPOSALS))
        objectness, chosen = padded.topk(MOST_PROPOSALS)
        boxes = F.pad(cells.boxes()[0], (0, 0, 0, MOST_PROPOSALS))[chosen]
        return boxes, objectness, self._probabilities(inputs, boxes)

    def _probabilities(self, inputs: Sequence[Tensor], boxes: Tensor) -> Tensor:
        return pooled_by_class(self.classify(inputs, [boxes]).softmax(1), self.classes)

    def batch_loss(self, features: Sequence[Tensor], truth: Sequence[Targets]) -> Loss:
        cells = self.locator(features)
        logits = self.classify(features, [jittered(objects.boxes) for objects in truth])
        classes = torch.cat([objects.classes for objects in truth])
        entropy = F.cross_entropy(logits, classes, reduction="sum")
        return Loss(localisation_loss(cells, truth), Term(entropy, len(classes), logits))

    def loss_terms(self, inputs: Sequence[Tensor], targets: Targets) -> Loss:
        return self.batch_loss(inputs, [targets])

    def memory_probe(self, inputs: Sequence[Tensor], targets: Targets) -> Tensor:
        cell_outputs = weighted_outputs(self.locator(inputs), targets.boxes)
        logits = self.classify(inputs, [jittered(targets.boxes)])
        return signed_sum(torch.cat([cell_outputs, logits.flatten()]))

    def useful_features(self, across: float) -> int:
        """Small objects are classified without the coarsest level, which shows their neighbours."""
        channels = self.backbone.channels
        return sum(channels if across >= _LEAST_CELLS * STRIDES[-1] else channels[:-1])

    def file_header(self) -> dict[str, Any]:
        return self.header().model_dump()

    @classmethod
    def from_section(cls, section: Section) -> Self:
        header = Header.model_validate(section.header)
        detector = cls(
            make_backbone(header.backbone, download=False), header.classes, header.image_size
        )
        detector.threshold = header.threshold
        detector.traits = detector.traits if header.mirror else replace(detector.traits, mirrors=())
        load_weights(detector, section)
        return detector

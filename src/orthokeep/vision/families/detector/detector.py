"""The adapter of our own detector."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn
from typing_extensions import Self

from orthokeep.io.tensorfile import Section
from orthokeep.vision.families.adapter import Solvable, load_weights, signed_sum
from orthokeep.vision.families.detector.backbones import STRIDES, make_backbone
from orthokeep.vision.families.detector.correction import correcting_term
from orthokeep.vision.families.detector.export import detector_graph
from orthokeep.vision.families.detector.losses import jittered, locating_loss, weighted_outputs
from orthokeep.vision.families.detector.network import Network, pooled
from orthokeep.vision.families.registry import register
from orthokeep.vision.families.types import Loss, Objects, Term, Traits

if TYPE_CHECKING:
    from onnx import ModelProto

_LEAST_CELLS = 2


class _Header(BaseModel):
    backbone: str
    classes: Annotated[list[str], Field(min_length=1)]
    image_size: PositiveInt
    threshold: Annotated[float, Field(ge=0, le=1)]


@register
class Detector(Network, Solvable):
    """It is its own adapter."""

    # Mirroring top to bottom suits a camera that looks down.
    traits = Traits(background=0, stride=STRIDES[-1], mirrors=(0, 1), stepped_views=1)
    file_section = "detector"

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

    def loss(
        self, inputs: Sequence[Tensor], boxes: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        localisation, classification = (
            t.mean() for t in self.loss_terms(inputs, Objects(boxes, classes)) if t
        )
        return localisation, classification

    def batch_loss(
        self, features: Sequence[Tensor], truth: Sequence[Objects], smoothing: float = 0.0
    ) -> Loss:
        cells = self.locator(features)
        logits = self.classify(features, [jittered(objects.boxes) for objects in truth])
        classes = torch.cat([objects.classes for objects in truth])
        entropy = F.cross_entropy(logits, classes, reduction="sum", label_smoothing=smoothing)
        return Loss(locating_loss(cells, truth), Term(entropy, len(classes), logits))

    @property
    def frozen_key(self) -> str | None:
        return self.backbone.name if self.backbone.frozen else None

    def input_side(self, size: tuple[int, int]) -> int:
        return self.image_size

    def loss_terms(self, inputs: Sequence[Tensor], objects: Objects) -> Loss:
        return self.batch_loss(inputs, [objects])

    def memory_probe(self, inputs: Sequence[Tensor], objects: Objects) -> Tensor:
        located = weighted_outputs(self.locator(inputs), objects.boxes)
        logits = self.classify(inputs, [jittered(objects.boxes)])
        return signed_sum(torch.cat([located, logits.flatten()]))

    def box_features(
        self, inputs: Sequence[Tensor], boxes: Sequence[Tensor], *, exactly: bool = False
    ) -> Tensor:
        return pooled(inputs, boxes if exactly else [*map(jittered, boxes)])

    def useful_features(self, across: float) -> int:
        """Small objects are classified without the coarsest level, which shows their neighbours."""
        channels = self.backbone.channels
        return sum(channels if across >= _LEAST_CELLS * STRIDES[-1] else channels[:-1])

    def correction_loss(
        self, inputs: Sequence[Tensor], old: "Detector", boxes: Tensor, complete: bool
    ) -> Loss:
        with torch.no_grad():
            before = old.locator(inputs)
        return Loss(correcting_term(self.locator(inputs), before, old.threshold, boxes, complete))

    def network_summary(self) -> tuple[str, int]:
        return self.backbone.name, self.image_size

    def file_header(self) -> dict[str, Any]:
        return _Header(
            backbone=self.backbone.name,
            classes=self.classes,
            image_size=self.image_size,
            threshold=self.threshold,
        ).model_dump()

    @classmethod
    def from_section(cls, section: Section) -> Self:
        header = _Header.model_validate(section.header)
        detector = cls(
            make_backbone(header.backbone, download=False), header.classes, header.image_size
        )
        detector.threshold = header.threshold
        load_weights(detector, section)
        return detector

    def onnx_graph(self, frame_size: tuple[int, int], *, fixed: bool) -> "ModelProto":
        return detector_graph(self, frame_size, fixed=fixed)

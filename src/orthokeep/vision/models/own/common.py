"""What our two detectors share.

Localisation and classification are kept apart, which is what makes a new class cheap: the class
head is one linear layer, and can be solved from class statistics.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from orthokeep.vision.defaults import LARGEST_IMAGE_SIZE
from orthokeep.vision.models.own.backbones import Backbone
from orthokeep.vision.models.own.export import detector_graph
from orthokeep.vision.models.protocols import Exportable
from orthokeep.vision.models.pytorch.adapter import FromSection, SolvableAdapter
from orthokeep.vision.models.pytorch.pooling import pooled
from orthokeep.vision.models.pytorch.tensors import Targets
from orthokeep.vision.models.settings import Schedule

if TYPE_CHECKING:
    from onnx import ModelProto


class Header(BaseModel):
    backbone: str
    classes: Annotated[list[str], Field(min_length=1)]
    image_size: Annotated[PositiveInt, Field(le=LARGEST_IMAGE_SIZE)]
    threshold: Annotated[float, Field(ge=0, le=1)]
    mirror: bool = True


class OwnDetector(nn.Module, SolvableAdapter, FromSection, Exportable):
    """It is its own adapter. The names of its layers are keys in its file.

    A detection's score is its objectness times the root of its class's probability. The root keeps
    a new class's share of the probability from pushing objects below the threshold, which was
    chosen before that class existed.
    """

    schedule = Schedule(views=1)

    file_section = "detector"
    same_object_iou: ClassVar[float]  # above which the weaker of two proposals is left out
    classifier: nn.Linear

    def __init__(self, backbone: Backbone, classes: Sequence[str], image_size: int) -> None:
        super().__init__()
        self.classes = list(classes)
        self.image_size = image_size  # of the longer side, in pixels
        self.backbone = backbone

    @abstractmethod
    def class_head_maps(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[int]]:
        """The feature maps that the class head reads, and their strides."""

    @abstractmethod
    def fixed_proposals(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """For an export: boxes, objectness and class probabilities, padded to `MOST_PROPOSALS`."""

    @property
    def model(self) -> nn.Module:  # type: ignore[override]
        return self

    def class_layers(self) -> list[nn.Linear]:
        return [self.classifier]

    def classify(self, inputs: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """Class logits for the boxes of every image, in one (boxes, classes) tensor."""
        return self.classifier(self.box_features(inputs, boxes)).float()

    def box_features(self, inputs: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        return pooled(*self.class_head_maps(inputs), boxes)

    def loss(
        self, inputs: Sequence[Tensor], boxes: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        localisation, classification = (
            t.mean() for t in self.loss_terms(inputs, Targets(boxes, classes)) if t
        )
        return localisation, classification

    def input_side(self, size: tuple[int, int]) -> int:
        return self.image_size

    def network_summary(self) -> tuple[str, int]:
        return self.backbone.name, self.image_size

    def header(self) -> Header:
        return Header(
            backbone=self.backbone.name,
            classes=self.classes,
            image_size=self.image_size,
            threshold=self.threshold,
            mirror=bool(self.traits.mirrors),
        )

    def onnx_graph(self, frame_size: tuple[int, int], *, fixed: bool) -> "ModelProto":
        return detector_graph(self, frame_size, fixed=fixed)

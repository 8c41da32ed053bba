"""What our two detectors share.

Finding and naming are kept apart, which is what makes a new class cheap: the class head is one
linear layer, and can be solved from class statistics.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple

from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor, nn

from orthokeep.vision.defaults import LARGEST_IMAGE_SIZE
from orthokeep.vision.families.adapter import SolvableAdapter
from orthokeep.vision.families.detector.backbones import Backbone
from orthokeep.vision.families.detector.export import detector_graph
from orthokeep.vision.families.pooling import pooled
from orthokeep.vision.families.types import Objects

if TYPE_CHECKING:
    from onnx import ModelProto

FAINTEST = 0.02  # objectness below which a cell proposes nothing


class Header(BaseModel):
    backbone: str
    classes: Annotated[list[str], Field(min_length=1)]
    image_size: Annotated[PositiveInt, Field(le=LARGEST_IMAGE_SIZE)]
    threshold: Annotated[float, Field(ge=0, le=1)]
    mirror: bool = True


class Proposals(NamedTuple):
    """A detection's score is its objectness times the root of its class's probability.

    The root keeps a new class's share of the probability from pushing objects below the threshold,
    which was chosen before that class existed.
    """

    corners: Tensor
    objectness: Tensor
    probabilities: Tensor


class OwnDetector(nn.Module, SolvableAdapter):
    """It is its own adapter."""

    file_section = "detector"
    same_object_iou: ClassVar[float]  # above which the weaker of two proposals is left out
    classifier: nn.Linear

    def __init__(self, backbone: Backbone, classes: Sequence[str], image_size: int) -> None:
        super().__init__()
        self.classes = list(classes)
        self.image_size = image_size  # of the longer side, in pixels
        self.backbone = backbone

    @abstractmethod
    def naming_maps(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[int]]:
        """The feature maps that the class head reads, and their strides."""

    @abstractmethod
    def fixed_proposals(self, inputs: Sequence[Tensor]) -> Proposals:
        """For an export: `MOST_PROPOSALS` of one image, filled up with ones of no objectness."""

    @property
    def model(self) -> nn.Module:  # type: ignore[override]
        return self

    def class_layers(self) -> list[nn.Linear]:
        return [self.classifier]

    def classify(self, inputs: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """Class logits for the boxes of every image, in one (boxes, classes) tensor."""
        return self.classifier(self.box_features(inputs, boxes)).float()

    def box_features(self, inputs: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        return pooled(*self.naming_maps(inputs), boxes)

    def loss(
        self, inputs: Sequence[Tensor], boxes: Tensor, classes: Tensor
    ) -> tuple[Tensor, Tensor]:
        localisation, classification = (
            t.mean() for t in self.loss_terms(inputs, Objects(boxes, classes)) if t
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

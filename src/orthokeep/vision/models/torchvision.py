"""torchvision's detectors: FCOS, RetinaNet and Faster R-CNN."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from itertools import product
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt
from torch import Tensor, nn
from torchvision.models import detection, get_model
from torchvision.ops import FrozenBatchNorm2d
from typing_extensions import Self

from orthokeep.core.modes import unwrapped
from orthokeep.errors import InputError
from orthokeep.io.tensorfile import Section
from orthokeep.vision.models.outputs import output_names
from orthokeep.vision.models.pytorch.adapter import (
    EmbeddingAdapter,
    FromModel,
    FromSection,
    load_weights,
    same_network,
)
from orthokeep.vision.models.pytorch.class_rows import ClassLayer, ClassRows, grow
from orthokeep.vision.models.pytorch.pooling import pooled_over
from orthokeep.vision.models.pytorch.tensors import Transform
from orthokeep.vision.models.registry import register
from orthokeep.vision.models.settings import Epochs, Schedule

_EPOCHS = Epochs(passes=16, steps=300, batch=4, rate=1e-2, class_rate=5e-2)

_Setting = bool | int | FiniteFloat | None


class _Header(BaseModel):
    """A model as one of torchvision's builders makes it, with the settings that it had."""

    builder: str
    classes: Annotated[list[str], Field(min_length=1)]
    threshold: Annotated[float, Field(ge=0, le=1)]
    frozen_norms: list[str]  # the names of the BatchNorm layers that are torchvision's frozen kind
    anchor_sizes: list[list[FiniteFloat]]
    aspect_ratios: list[list[FiniteFloat]]
    min_size: list[PositiveInt]
    mean: list[FiniteFloat]
    std: list[FiniteFloat]
    settings: dict[str, dict[str, _Setting]]  # each module's plain numbers


class _Torchvision(EmbeddingAdapter, FromModel, FromSection):
    model: Any
    schedule = Schedule(epochs=_EPOCHS)
    kinds: ClassVar[tuple[type[nn.Module], ...]]
    builders: ClassVar[tuple[str, ...]]
    classification_key: ClassVar[str]  # in the model's dictionary of losses

    @staticmethod
    @abstractmethod
    def outputs_of(model: Any) -> int:
        """The number of its class outputs, with the background's."""

    def loss(self, inputs: Tensor, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        losses = self.model(list(inputs), [{"boxes": boxes, "labels": classes}])
        classification = losses.pop(self.classification_key)
        return torch.stack([*losses.values()]).sum(), classification

    def detect(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.model(list(inputs))
        return found["boxes"], found["labels"], found["scores"]

    def box_features(self, inputs: Tensor, boxes: Sequence[Tensor]) -> Tensor:
        images, _ = self.model.transform(list(inputs))
        maps = self.model.backbone(images.tensors)
        levels = [*maps.values()][:3] if isinstance(maps, dict) else [maps]
        scale = images.image_sizes[0][1] / inputs.shape[3]
        return pooled_over(levels, images.tensors.shape[:1:-1], boxes[0] * scale)

    def network_summary(self) -> tuple[str, int]:
        return type(self.model).__name__, self.model.transform.max_size

    def _pyramid(self) -> list[nn.Module]:
        backbone = self.model.backbone
        return [backbone.fpn] if hasattr(backbone, "fpn") else []

    @classmethod
    def recognises_model(cls, model: object) -> bool:
        return isinstance(model, nn.Module) and isinstance(unwrapped(model), cls.kinds)

    @classmethod
    def from_model(
        cls, model: Any, classes: Sequence[str] | None, transform: Transform | None
    ) -> Self:
        model = deepcopy(unwrapped(model))
        return cls(model, output_names(cls.outputs_of(model), classes))

    def file_header(self) -> dict[str, Any] | None:
        modules = dict(self.model.named_modules())
        anchors, transform = _anchor_generator(self.model), self.model.transform
        header = _Header(
            builder="",
            classes=self.classes,
            threshold=self.threshold,
            frozen_norms=[n for n, one in modules.items() if isinstance(one, FrozenBatchNorm2d)],
            anchor_sizes=anchors.sizes,
            aspect_ratios=anchors.aspect_ratios,
            min_size=transform.min_size,
            mean=transform.image_mean,
            std=transform.image_std,
            settings={name: own for name, one in modules.items() if (own := _settings(one))},
        )
        for builder in self.builders:
            header.builder = builder
            with torch.random.fork_rng([]):
                if same_network(_built(header), self.model):
                    return header.model_dump()
        return None

    @classmethod
    def from_section(cls, section: Section) -> Self:
        header = _Header.model_validate(section.header)
        if header.builder not in cls.builders:
            raise InputError(f"damaged: torchvision has no such detector as {header.builder!r}")
        adapter = cls(_built(header), header.classes)
        adapter.threshold = header.threshold
        load_weights(adapter, section)
        return adapter


@register
class SingleStage(_Torchvision):
    """FCOS and RetinaNet."""

    kinds = detection.FCOS, detection.RetinaNet
    builders = "fcos_resnet50_fpn", "retinanet_resnet50_fpn", "retinanet_resnet50_fpn_v2"
    file_section = "single_stage"
    classification_key = "classification"

    @staticmethod
    def outputs_of(model: Any) -> int:
        return model.head.classification_head.num_classes

    def class_layers(self) -> list[ClassLayer]:
        return [self.model.head.classification_head.cls_logits]

    def learning(self) -> list[nn.Module]:
        return [*self._pyramid(), self.model.head]

    def add_classes(self, names: Sequence[str]) -> None:
        super().add_classes(names)
        self.model.head.classification_head.num_classes = len(self.classes)


@register
class TwoStage(_Torchvision):
    """Faster R-CNN, whose boxes are refined by rows of each class's own."""

    kinds = (detection.FasterRCNN,)
    builders = (
        "fasterrcnn_mobilenet_v3_large_fpn",
        "fasterrcnn_resnet50_fpn",
        "fasterrcnn_resnet50_fpn_v2",
    )
    file_section = "two_stage"
    classification_key = "loss_classifier"

    @staticmethod
    def outputs_of(model: Any) -> int:
        if model.roi_heads.has_mask() or model.roi_heads.has_keypoint():
            raise InputError(f"{type(model).__name__} needs more than boxes to learn a class")
        return model.roi_heads.box_predictor.cls_score.out_features

    def class_layers(self) -> list[ClassLayer]:
        return [self.model.roi_heads.box_predictor.cls_score]

    def learning(self) -> list[nn.Module]:
        return [*self._pyramid(), self.model.rpn, self.model.roi_heads]

    def add_classes(self, names: Sequence[str]) -> None:
        grow(self.model.roi_heads.box_predictor.bbox_pred, len(self.classes), len(names), each=4)
        super().add_classes(names)

    def class_rows(self) -> list[ClassRows]:
        boxes = self.model.roi_heads.box_predictor.bbox_pred
        return [*super().class_rows(), ClassRows.by_class(boxes, len(self.classes), each=4)]


def _anchor_generator(model: Any) -> Any:
    return getattr(model, "rpn", model).anchor_generator


def _settings(module: nn.Module) -> dict[str, Any]:
    """Such as thresholds and input sizes. Of torch's own layers, the builder decides all."""
    own = vars(module) if type(module).__module__.startswith("torchvision") else {}
    flat = {key: value for key, value in own.items() if key[0] != "_" and key != "training"}
    for table, mode in product(("_pre_nms_top_n", "_post_nms_top_n"), ("training", "testing")):
        flat |= {f"{table}.{mode}": own[table][mode]} if table in own else {}
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}


def _built(header: _Header) -> nn.Module:
    """With random weights. Nothing is downloaded."""
    model = get_model(header.builder, weights_backbone=None, num_classes=len(header.classes))
    for name, module in list(model.named_modules()):
        if name in header.frozen_norms and isinstance(module, nn.BatchNorm2d):
            parent, _, own = name.rpartition(".")
            module = FrozenBatchNorm2d(module.num_features)
            setattr(model.get_submodule(parent), own, module)
        stored = header.settings.get(name, {})
        for key in stored.keys() & _settings(module).keys():
            table, _, entry = key.rpartition(".")
            (getattr(module, table) if table else vars(module))[entry] = stored[key]
    anchors, transform = _anchor_generator(model), model.transform
    anchors.__init__(
        *(tuple(map(tuple, one)) for one in (header.anchor_sizes, header.aspect_ratios))
    )
    transform.min_size = tuple(header.min_size)
    transform.image_mean, transform.image_std = header.mean, header.std
    return model.eval()

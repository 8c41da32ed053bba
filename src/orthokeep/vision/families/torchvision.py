"""Adapters for torchvision's detectors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orthokeep.vision.families.adapter import Adapter, ClassLayer, grow


class _Torchvision(Adapter):
    model: Any
    naming_key: str  # in the model's dictionary of losses

    def loss(self, inputs: Tensor, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        losses = self.model(list(inputs), [{"boxes": boxes, "labels": classes}])
        naming = losses.pop(self.naming_key)
        return torch.stack([*losses.values()]).sum(), naming

    def detect(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (found,) = self.model(list(inputs))
        return found["boxes"], found["labels"], found["scores"]

    def _pyramid(self) -> list[nn.Module]:
        backbone = self.model.backbone
        return [backbone.fpn] if hasattr(backbone, "fpn") else []


class SingleStage(_Torchvision):
    """FCOS and RetinaNet."""

    naming_key = "classification"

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


class TwoStage(_Torchvision):
    """Faster R-CNN, whose boxes are refined by rows of each class's own."""

    naming_key = "loss_classifier"

    @staticmethod
    def outputs_of(model: Any) -> int:
        return model.roi_heads.box_predictor.cls_score.out_features

    def class_layers(self) -> list[ClassLayer]:
        return [self.model.roi_heads.box_predictor.cls_score]

    def learning(self) -> list[nn.Module]:
        return [*self._pyramid(), self.model.rpn, self.model.roi_heads]

    def add_classes(self, names: Sequence[str]) -> None:
        grow(self.model.roi_heads.box_predictor.bbox_pred, len(self.classes), len(names), each=4)
        super().add_classes(names)

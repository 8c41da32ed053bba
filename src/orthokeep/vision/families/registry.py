"""Choosing the adapter for a user's model."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import nn
from torchvision.models.detection import FCOS, FasterRCNN, RetinaNet

from orthokeep.core.modes import unwrapped
from orthokeep.errors import InputError
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.classifier.classifier import (
    Classifier,
    Transform,
    last_linear,
    preparation_of,
)
from orthokeep.vision.families.torchvision import SingleStage, TwoStage


def adapted(
    model: nn.Module | Adapter, classes: Sequence[str] | None, transform: Transform | None
) -> Adapter:
    """An adapter on a copy of the model, in which only the parts that learn need gradients.

    Without `classes`, the outputs have the names that a timm model carries, or their numbers.
    """
    if isinstance(model, Adapter):
        adapter = model.copy()
    else:
        adapter = _recognised(deepcopy(unwrapped(model)), classes, transform)
    if transform and not isinstance(adapter, Classifier):
        raise InputError("a transform is for a classifier; a detector prepares its own images")
    if any(parameter.dtype != torch.float32 for parameter in adapter.model.parameters()):
        raise InputError("the model must be in float32; call model.float() first")
    adapter.model.eval().requires_grad_(False)
    for part in adapter.learning():
        part.requires_grad_()
    return adapter


def outputs_of(model: nn.Module) -> int:
    """The number of its class outputs, with the background's where it has one."""
    family = _detector_family(model)
    return family.outputs_of(model) if family else last_linear(model).out_features


def _detector_family(model: nn.Module) -> type[SingleStage] | type[TwoStage] | None:
    if isinstance(model, FCOS | RetinaNet):
        return SingleStage
    if isinstance(model, FasterRCNN):
        if model.roi_heads.has_mask() or model.roi_heads.has_keypoint():
            raise InputError(f"{type(model).__name__} needs more than boxes to learn a class")
        return TwoStage
    return None


def _recognised(
    model: nn.Module, classes: Sequence[str] | None, transform: Transform | None
) -> Adapter:
    count = outputs_of(model)
    if classes is None:
        own = getattr(model, "pretrained_cfg", {}).get("label_names") or []
        classes = own if len(own) == count else [str(index) for index in range(count)]
    if isinstance(classes, str) or len(classes) != count:
        raise InputError(
            f"the model has {count} class outputs, but {len(classes)} classes are named; give a "
            "name for each output, also for a detector's background"
        )
    if family := _detector_family(model):
        return family(model, classes)
    return Classifier(model, classes, transform or preparation_of(model))

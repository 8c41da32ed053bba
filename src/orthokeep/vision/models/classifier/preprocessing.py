"""How an image becomes a classifier's input."""

import warnings
from contextlib import suppress
from functools import cache
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import models

from orthokeep.errors import validating
from orthokeep.vision.models.onnx.preparation import Preparation
from orthokeep.vision.models.pytorch.tensors import Transform


class Preprocessing(Preparation, frozen=True):
    def __call__(self, image: Image.Image) -> Tensor:
        return _transform(self)(image)


@cache
def _transform(preprocessing: Preprocessing) -> Transform:
    return timm.data.transforms_factory.create_transform(**dict(preprocessing))


def preprocessing_of(model: nn.Module) -> Preprocessing:
    """As timm's model says, or as torchvision's weights for that network do."""
    if preset := _torchvision_preset(model):
        side = preset.crop_size[0]
        return Preprocessing(
            input_size=(3, side, side),
            interpolation=preset.interpolation.value,
            mean=preset.mean,
            std=preset.std,
            crop_pct=side / (preset.resize_size[0] + 0.01),  # since timm rounds down
        )
    with validating("the model's pretrained_cfg"):
        return Preprocessing.model_validate(getattr(model, "pretrained_cfg", {}))


def _torchvision_preset(model: nn.Module) -> Any:
    """If it is not for 224 pixels. Which builder made a model is told from its convolutions."""
    own, size = _convolutions(model), getattr(model, "image_size", None)
    for name in models.list_models(models):
        if models.get_model_builder(name).__module__ != type(model).__module__:
            continue
        weights = models.get_model_weights(name)
        presets = [one.transforms() for one in (weights["DEFAULT"], *weights)]
        preset = next((one for one in presets if size in (None, one.crop_size[0])), None)
        if preset and preset.crop_size != [224]:
            with suppress(RuntimeError), torch.device("meta"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if _convolutions(models.get_model(name)) == own:
                    return preset
    return None


def _convolutions(model: nn.Module) -> list[torch.Size]:
    """Without an auxiliary head, which may have been taken off."""
    return [p.shape for name, p in model.named_parameters() if p.ndim == 4 and "Aux" not in name]

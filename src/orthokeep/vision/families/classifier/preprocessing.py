"""How an image becomes a classifier's input."""

import warnings
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Literal

import timm
import torch
from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torchvision import models

from orthokeep.errors import validating
from orthokeep.vision.defaults import LARGEST_IMAGE_SIZE
from orthokeep.vision.families.types import Transform

_Side = Annotated[PositiveInt, Field(le=LARGEST_IMAGE_SIZE)]


class Preprocessing(BaseModel, frozen=True):
    """In timm's terms. The defaults are torchvision's."""

    input_size: tuple[Literal[3], _Side, _Side] = (3, 224, 224)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"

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

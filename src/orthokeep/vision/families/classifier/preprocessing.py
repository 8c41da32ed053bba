"""How an image becomes a classifier's input."""

from functools import cache
from typing import Literal

import timm
from PIL import Image
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor, nn

from orthokeep.vision.families.types import Transform


class Preprocessing(BaseModel, frozen=True):
    """In timm's terms. The defaults are torchvision's."""

    input_size: tuple[Literal[3], PositiveInt, PositiveInt] = (3, 224, 224)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    crop_pct: PositiveFloat = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"

    def __call__(self, image: Image.Image) -> Tensor:
        return _transform(self)(image)


@cache
def _transform(preprocessing: Preprocessing) -> Transform:
    return timm.data.transforms_factory.create_transform(**dict(preprocessing))


def preprocessing_of(model: nn.Module) -> Preprocessing:
    return Preprocessing.model_validate(getattr(model, "pretrained_cfg", {}))

"""How a classifier wants its images, said without torch."""

from typing import Annotated, Literal

from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from orthokeep.vision.defaults import LARGEST_IMAGE_SIZE

Side = Annotated[PositiveInt, Field(le=LARGEST_IMAGE_SIZE)]


class Preparation(BaseModel, frozen=True):
    """In timm's terms. The defaults are torchvision's."""

    input_size: tuple[Literal[3], Side, Side] = (3, 224, 224)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"

    def cropped(self, image: Image.Image) -> Image.Image:
        """As timm scales and cuts it, for a square input and any mode but `border`."""
        side = self.input_size[1]
        least = int(side / self.crop_pct)
        size = [int(least * one / min(image.size)) for one in image.size]
        width, height = size if self.crop_mode == "center" else (least, least)
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        left, top = round((width - side) / 2), round((height - side) / 2)
        return image.crop((left, top, left + side, top + side))

"""Scaling an image, and placing it on a padded canvas."""

import math
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import numpy as np
from PIL import Image

from orthokeep.errors import extra

Size = tuple[int, int]  # width, height

PADDING = 114  # the canvas's grey


@cache
def opencv() -> ModuleType:
    """Only a YOLO needs it."""
    with extra("yolo"):
        return import_module("cv2")


def scaled(size: Size, longer_side: float) -> Size:
    width, height = (max(round(side * longer_side / max(size)), 1) for side in size)
    return width, height


def canvas_of(sizes: Sequence[Size], stride: int) -> Size:
    """The smallest that holds any of these sizes and divides into whole cells."""
    width, height = (math.ceil(max(side) / stride) * stride for side in zip(*sizes, strict=True))
    return width, height


def placed(
    image: Image.Image, size: Size, canvas: Size, corner: Size = (0, 0), *, smooth: bool = True
) -> Image.Image:
    """Unless it is `smooth`, it is scaled as Ultralytics does it, which skips pixels."""
    if image.size != size and not smooth:
        image = Image.fromarray(opencv().resize(np.asarray(image), size))
    elif image.size != size:
        image = image.resize(size, Image.Resampling.BILINEAR)
    if (size, corner) == (canvas, (0, 0)):
        return image
    result = Image.new("RGB", canvas, (PADDING,) * 3)
    result.paste(image, corner)
    return result

"""A source's picture, which is converted only into the forms that somebody asks for."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from orthokeep.vision.data.images import as_image
from orthokeep.vision.data.scaling import Size

Pixels = NDArray[np.uint8]


class Picture(ABC):
    """It is upright, and has square pixels."""

    size: Size

    @property
    @abstractmethod
    def rgb(self) -> Pixels | Image.Image:
        """Whichever of the two is at hand. A model takes both."""

    @abstractmethod
    def grey(self, size: Size) -> Pixels:
        """Scaled down."""

    @cached_property
    def image(self) -> Image.Image:
        return as_image(self.rgb)


class Still(Picture):
    def __init__(self, frame: object) -> None:
        self._image = as_image(frame)
        self.size = self._image.size

    @property
    def rgb(self) -> Image.Image:
        return self._image

    def grey(self, size: Size) -> Pixels:
        return np.asarray(self._image.convert("L").resize(size, Image.Resampling.BOX))

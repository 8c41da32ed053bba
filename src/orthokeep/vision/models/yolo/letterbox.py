"""Scaling and padding an image as Ultralytics' `predict` does, and moving boxes with it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from orthokeep.vision.models.yolo.library import opencv

GREY = 114


class Letterbox(NamedTuple):
    """Where an image lies in the network's input, in pixels."""

    width: int
    height: int
    scaled_width: int
    scaled_height: int
    spare_width: int
    spare_height: int

    @classmethod
    def of(cls, width: int, height: int, room: Sequence[int], stride: int) -> "Letterbox":
        """Scaled to fit the room's width and height, and padded to whole cells only."""
        ratio = min(room[0] / width, room[1] / height)
        across, down = (max(round(side * ratio), 1) for side in (width, height))
        return cls(width, height, across, down, -across % stride, -down % stride)

    @property
    def corner(self) -> tuple[int, int]:
        return self.spare_width // 2, self.spare_height // 2

    def pixels(self, images: Sequence[NDArray[np.uint8]]) -> Tensor:
        """Bytes, with the channels last. Only OpenCV's scaling gives their very scores."""
        if (size := (self.scaled_width, self.scaled_height)) != (self.width, self.height):
            images = [opencv().resize(image, size) for image in images]
        left, top = self.corner
        margins = 0, 0, left, self.spare_width - left, top, self.spare_height - top
        return F.pad(torch.from_numpy(np.stack(images)), margins, value=GREY)

    def unpadded(self, pixels: Tensor) -> Tensor:
        left, top = self.corner
        return pixels[top : top + self.scaled_height, left : left + self.scaled_width]

    def to_scaled(self, boxes: Tensor) -> Tensor:
        return boxes * self._placement(boxes)[0]

    def to_input(self, boxes: Tensor) -> Tensor:
        scale, corner = self._placement(boxes)
        return boxes * scale + corner

    def to_image(self, boxes: Tensor) -> Tensor:
        scale, corner = self._placement(boxes)
        clipped: Tensor = clip_boxes_to_image((boxes - corner) / scale, (self.height, self.width))
        return clipped

    def _placement(self, like: Tensor) -> tuple[Tensor, Tensor]:
        scale = [self.scaled_width / self.width, self.scaled_height / self.height]
        return like.new_tensor(scale * 2), like.new_tensor(self.corner * 2)


def letterbox_in(inputs: Sequence[Tensor]) -> Letterbox:
    """A YOLO's `inputs` are the images' `pixels`, and then each one's letterbox."""
    return Letterbox(*inputs[1][0].tolist())

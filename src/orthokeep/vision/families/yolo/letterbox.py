"""Scaling and padding an image as Ultralytics' `predict` does, and moving boxes with it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from orthokeep.errors import extra

_GREY = 114


class Letterbox(NamedTuple):
    """Where an image lies in the network's input, in pixels."""

    width: int
    height: int
    scaled_width: int
    scaled_height: int
    spare_width: int
    spare_height: int

    @classmethod
    def of(cls, width: int, height: int, room: tuple[int, int], stride: int) -> "Letterbox":
        """Scaled to fit the room's width and height, and padded to whole cells only."""
        ratio = min(room[0] / width, room[1] / height)
        across, down = (max(round(side * ratio), 1) for side in (width, height))
        return cls(width, height, across, down, -across % stride, -down % stride)

    def pixels(self, images: Sequence[NDArray[np.uint8]], device: torch.device) -> Tensor:
        """From bytes with the channels last. Only OpenCV's scaling gives their very scores."""
        if (size := (self.scaled_width, self.scaled_height)) != (self.width, self.height):
            with extra("yolo"):
                import cv2
            images = [np.asarray(cv2.resize(image, size), np.uint8) for image in images]
        left, top = self.spare_width // 2, self.spare_height // 2
        margins = 0, 0, left, self.spare_width - left, top, self.spare_height - top
        padded = F.pad(torch.from_numpy(np.stack(images)), margins, value=_GREY)
        return padded.to(device).permute(0, 3, 1, 2) / 255

    def to_input(self, boxes: Tensor) -> Tensor:
        scale, corner = self._placement(boxes)
        return boxes * scale + corner

    def to_image(self, boxes: Tensor) -> Tensor:
        scale, corner = self._placement(boxes)
        clipped: Tensor = clip_boxes_to_image((boxes - corner) / scale, (self.height, self.width))
        return clipped

    def _placement(self, like: Tensor) -> tuple[Tensor, Tensor]:
        scale = [self.scaled_width / self.width, self.scaled_height / self.height]
        corner = [self.spare_width // 2, self.spare_height // 2]
        return like.new_tensor(scale * 2), like.new_tensor(corner * 2)

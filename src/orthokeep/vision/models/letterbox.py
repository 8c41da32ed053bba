"""Scaling and padding an image as Ultralytics' `predict` does, and moving boxes with it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orthokeep.arrays import Array, like
from orthokeep.vision.data.scaling import PADDING, opencv


class Letterbox(NamedTuple):
    """Where an image lies in the network's input, in pixels."""

    width: int
    height: int
    scaled_width: int
    scaled_height: int
    spare_width: int
    spare_height: int

    @classmethod
    def of(cls, width: int, height: int, room: Sequence[int], stride: int | None) -> "Letterbox":
        """Scaled to fit the room's width and height, and padded to whole cells or else to that."""
        ratio = min(room[0] / width, room[1] / height)
        across, down = (max(round(side * ratio), 1) for side in (width, height))
        spare = (-across % stride, -down % stride) if stride else (room[0] - across, room[1] - down)
        return cls(width, height, across, down, *spare)

    @property
    def corner(self) -> tuple[int, int]:
        return self.spare_width // 2, self.spare_height // 2

    def pixels(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """With the channels last. Only OpenCV's scaling gives Ultralytics' very scores."""
        cv2, (left, top) = opencv(), self.corner
        image = cv2.resize(image, (self.scaled_width, self.scaled_height))
        margins = top, self.spare_height - top, left, self.spare_width - left
        return cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT, value=(PADDING,) * 3)

    def unpadded(self, pixels: Array) -> Array:
        left, top = self.corner
        return pixels[top : top + self.scaled_height, left : left + self.scaled_width]

    def to_scaled(self, boxes: Array) -> Array:
        return boxes * self._placement(boxes)[0]

    def to_input(self, boxes: Array) -> Array:
        scale, corner = self._placement(boxes)
        return boxes * scale + corner

    def to_image(self, boxes: Array) -> Array:
        scale, corner = self._placement(boxes)
        return (boxes - corner) / scale

    def _placement(self, boxes: Array) -> tuple[Array, Array]:
        scale = [self.scaled_width / self.width, self.scaled_height / self.height]
        return like(boxes, scale * 2), like(boxes, self.corner * 2)


def letterbox_in(inputs: Sequence[Array]) -> Letterbox:
    """The last of a YOLO's `inputs` has each image's letterbox."""
    return Letterbox(*map(int, inputs[-1][0].tolist()))

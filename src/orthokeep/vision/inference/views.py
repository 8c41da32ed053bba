"""Turning an image into the detector's input, as it is or varied for training."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image, ImageEnhance
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image
from torchvision.transforms.functional import pil_to_tensor

from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import open_image
from orthokeep.vision.families.adapter import Adapter, Objects

Size = tuple[int, int]  # width, height

PADDING = 114
_ZOOM = (0.8, 1.2)
_LIGHT = (0.8, 1.2)
_LEAST_VISIBLE = 0.3  # of its area, for an object that a view cuts to count as shown


@dataclass(frozen=True)
class View:
    """One way to put a sample on the canvas. The image is opened only for its pixels."""

    sample: Sample
    longer_side: float
    canvas: Size
    corner: Size = (0, 0)
    light: float | None = None  # None for the image as it is
    mirrored: tuple[int, ...] = ()  # axes: 0 for x, 1 for y

    def pixels(self) -> Tensor:
        """(3, height, width), in bytes."""
        if self.light is None:
            image = open_image(self.sample.image)
        else:
            image = open_image(self.sample.image, self.longer_side / max(self.sample.size))
            image = ImageEnhance.Brightness(image).enhance(self.light)
        size = scaled(self.sample.size, self.longer_side)
        pixels = _placed(image, size, self.canvas, self.corner)
        return pixels.flip([-1 - axis for axis in self.mirrored])

    def objects(self, detector: Adapter) -> Objects:
        whole = torch.tensor(self.sample.boxes).view(-1, 4)
        whole = whole * box_scale(self.sample.size, self.longer_side)
        boxes = clip_boxes_to_image(whole + torch.tensor(self.corner * 2), self.canvas[::-1])
        shown = box_area(boxes) >= _LEAST_VISIBLE * box_area(whole)
        for axis in self.mirrored:
            boxes[:, [axis, axis + 2]] = self.canvas[axis] - boxes[:, [axis + 2, axis]]
        indices = [detector.classes.index(name) for name in self.sample.names]
        classes = torch.tensor(indices, dtype=torch.long)
        return Objects(boxes[shown].to(detector.device), classes[shown].to(detector.device))


def view_of(detector: Adapter, sample: Sample, number: int = 0, canvas: Size | None = None) -> View:
    """View 0 is the image as it is. The others are zoomed, shifted, relit and mirrored.

    They depend on the file's name and `number` alone, so that runs can share their features.
    """
    canvas = canvas or canvas_for([sample.size], detector)
    if number == 0:
        return View(sample, detector._longer_side(sample.size), canvas)
    rng = random.Random(f"{sample.image.name} {number}".encode(errors="replace"))
    longer_side = detector._longer_side(sample.size) * rng.uniform(*_ZOOM)
    size = scaled(sample.size, longer_side)
    x, y = (round(rng.random() * (room - side)) for room, side in zip(canvas, size, strict=True))
    mirrored = tuple(axis for axis in detector._mirrors if rng.random() < 0.5)
    return View(sample, longer_side, canvas, (x, y), rng.uniform(*_LIGHT), mirrored)


def scaled(size: Size, longer_side: float) -> Size:
    width, height = (max(round(side * longer_side / max(size)), 1) for side in size)
    return width, height


def canvas_for(sizes: Sequence[Size], detector: Adapter) -> Size:
    """The smallest input that holds any of these images and divides into whole cells."""
    sides = zip(*(scaled(size, detector._longer_side(size)) for size in sizes), strict=True)
    width, height = (math.ceil(max(side) / detector._stride) * detector._stride for side in sides)
    return width, height


def box_scale(size: Size, longer_side: float) -> Tensor:
    """What to multiply an image's boxes by when it is scaled."""
    return (torch.tensor(scaled(size, longer_side)) / torch.tensor(size)).repeat(2)


def plain_pixels(image: Image.Image, detector: Adapter) -> Tensor:
    size = scaled(image.size, detector._longer_side(image.size))
    return _placed(image, size, canvas_for([image.size], detector))


def _placed(image: Image.Image, size: Size, canvas: Size, corner: Size = (0, 0)) -> Tensor:
    result = Image.new("RGB", canvas, (PADDING,) * 3)
    result.paste(image.resize(size, Image.Resampling.BILINEAR), corner)
    return pil_to_tensor(result)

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

from orthokeep.vision.backbones import STRIDES
from orthokeep.vision.data import Sample
from orthokeep.vision.detector import Detector, Objects
from orthokeep.vision.images import open_image

Size = tuple[int, int]  # width, height

_PADDING = (114, 114, 114)
_ZOOM = (0.8, 1.2)
_LIGHT = (0.8, 1.2)
_LEAST_VISIBLE = 0.3  # of its area, for an object that a view cuts to count as shown


@dataclass(frozen=True)
class View:
    pixels: Tensor  # (3, height, width), bytes
    objects: Objects


def scaled(size: Size, longer_side: float) -> Size:
    width, height = (max(round(side * longer_side / max(size)), 1) for side in size)
    return width, height


def canvas_for(sizes: Sequence[Size], image_size: int) -> Size:
    """The smallest input that holds any of these images and divides into whole cells."""
    sides = zip(*(scaled(size, image_size) for size in sizes), strict=True)
    width, height = (math.ceil(max(side) / STRIDES[-1]) * STRIDES[-1] for side in sides)
    return width, height


def _placed(image: Image.Image, size: Size, canvas: Size, corner: Size = (0, 0)) -> Tensor:
    result = Image.new("RGB", canvas, _PADDING)
    result.paste(image.resize(size, Image.Resampling.BILINEAR), corner)
    return pil_to_tensor(result)


def box_scale(size: Size, longer_side: float) -> Tensor:
    """What to multiply an image's boxes by when it is scaled."""
    return (torch.tensor(scaled(size, longer_side)) / torch.tensor(size)).repeat(2)


def plain_pixels(image: Image.Image, image_size: int, canvas: Size | None = None) -> Tensor:
    canvas = canvas or canvas_for([image.size], image_size)
    return _placed(image, scaled(image.size, image_size), canvas)


def _objects(detector: Detector, sample: Sample, longer_side: float) -> Objects:
    boxes = torch.tensor(sample.boxes).view(-1, 4) * box_scale(sample.size, longer_side)
    classes = [detector.classes.index(name) for name in sample.names]
    return Objects(boxes, torch.tensor(classes, dtype=torch.long))


def plain_objects(detector: Detector, sample: Sample) -> Objects:
    return _objects(detector, sample, detector.image_size)


def plain_view(detector: Detector, sample: Sample, canvas: Size | None = None) -> View:
    pixels = plain_pixels(open_image(sample.image), detector.image_size, canvas)
    return View(pixels, plain_objects(detector, sample))


def varied_view(detector: Detector, sample: Sample, canvas: Size, rng: random.Random) -> View:
    """The image zoomed, shifted, relit and mirrored at random."""
    longer_side = detector.image_size * rng.uniform(*_ZOOM)
    size = scaled(sample.size, longer_side)
    x, y = (round(rng.random() * (room - side)) for room, side in zip(canvas, size, strict=True))
    image = open_image(sample.image, longer_side / max(sample.size))
    image = ImageEnhance.Brightness(image).enhance(rng.uniform(*_LIGHT))
    pixels = _placed(image, size, canvas, (x, y))

    whole, classes = _objects(detector, sample, longer_side)
    boxes = clip_boxes_to_image(whole + torch.tensor([x, y, x, y]), canvas[::-1])
    shown = box_area(boxes) >= _LEAST_VISIBLE * box_area(whole)
    for axis in (0, 1):
        if rng.random() < 0.5:
            pixels = pixels.flip(-1 - axis)
            boxes[:, [axis, axis + 2]] = canvas[axis] - boxes[:, [axis + 2, axis]]
    return View(pixels, Objects(boxes[shown], classes[shown]))


def features_of(detector: Detector, pixels: Sequence[Tensor]) -> list[Tensor]:
    return detector.backbone(torch.stack(list(pixels)).to(detector.device) / 255)


def on_device(objects: Objects, device: torch.device) -> Objects:
    return Objects(objects.boxes.to(device), objects.classes.to(device))

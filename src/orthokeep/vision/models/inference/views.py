"""Views of an image: as it is, or augmented for training."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageEnhance

from orthokeep.arrays import Floats
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections, areas, as_boxes, clipped
from orthokeep.vision.data.images import open_image
from orthokeep.vision.data.sample import Box
from orthokeep.vision.data.scaling import PADDING, Size, canvas_of, placed, scaled
from orthokeep.vision.models.protocols import Predictor

MIRRORING = Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM
_LIGHT = (0.8, 1.2)
ENOUGH = 150  # images, and objects of a class, from which on augmentation adds little
_FIRST = 5
_DETAILED = 1000  # pixels along its longer side, at which a larger photo may be decoded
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
    hidden: tuple[Box, ...] = ()  # regions that are painted over
    spared: tuple[Box, ...] = ()  # within those
    smooth: bool = True
    whole: bool = False  # decoded at its full size

    def without_crowds(self) -> "View":
        """No learner can then take an unlabelled object in one for the background."""
        hidden = tuple(box for _, box in self.sample.crowds)
        spared = self.sample.boxes + self.sample.refuted
        return replace(self, hidden=hidden, spared=spared) if hidden else self

    def picture(self) -> Image.Image:
        side = self.longer_side if self.light else max(2 * self.longer_side, _DETAILED)
        image = open_image(self.sample.image, 1 if self.whole else side / max(self.sample.size))
        if self.light:
            image = ImageEnhance.Brightness(image).enhance(self.light)
        size = scaled(self.sample.size, self.longer_side)
        image = placed(self._painted(image), size, self.canvas, self.corner, smooth=self.smooth)
        for axis in self.mirrored:
            image = image.transpose(MIRRORING[axis])
        return image

    def _painted(self, image: Image.Image) -> Image.Image:
        if not self.hidden:
            return image
        mask, scale = Image.new("1", image.size), image.width / self.sample.size[0]
        for boxes, painted in ((self.hidden, 1), (self.spared, 0)):
            for box in boxes:
                x0, y0, x1, y1 = (round(side * scale) for side in box)
                mask.paste(painted, (x0, y0, x1, y1))
        image.paste((PADDING,) * 3, mask=mask)
        return image

    def labels(self, classes: Sequence[str]) -> Detections:
        whole = as_boxes(self.sample.boxes) * box_scale(self.sample.size, self.longer_side)
        boxes = clipped(whole + as_boxes(self.corner * 2), self.canvas)
        shown = areas(boxes) >= _LEAST_VISIBLE * areas(whole)
        for axis in self.mirrored:
            boxes[:, [axis, axis + 2]] = self.canvas[axis] - boxes[:, [axis + 2, axis]]
        indices = np.array([classes.index(name) for name in self.sample.names], np.int64)
        return Detections.labelled(boxes[shown], indices[shown])


def view_of(
    adapter: Predictor, sample: Sample, number: int = 0, canvas: Size | None = None
) -> View:
    """View 0 is the image as it is. The others are zoomed, shifted, relit and mirrored.

    They depend on the file's name and `number` alone, so that runs can share their features.
    """
    canvas, smooth = canvas or canvas_for([sample.size], adapter), adapter.traits.smooths
    if number == 0:
        side, whole = adapter.input_side(sample.size), adapter.traits.decodes_whole
        return View(sample, side, canvas, smooth=smooth, whole=whole)
    rng = random.Random(f"{sample.image.name} {number}".encode(errors="replace"))
    longer_side = adapter.input_side(sample.size) * rng.uniform(*adapter.traits.zoom)
    size = scaled(sample.size, longer_side)
    x, y = (round(rng.random() * (room - side)) for room, side in zip(canvas, size, strict=True))
    mirrored = tuple(axis for axis in adapter.traits.mirrors if rng.random() < 0.5)
    return View(sample, longer_side, canvas, (x, y), rng.uniform(*_LIGHT), mirrored, smooth=smooth)


def canvas_for(sizes: Sequence[Size], adapter: Predictor) -> Size:
    """The smallest input that holds any of these images and divides into whole cells."""
    return canvas_of([scaled(one, adapter.input_side(one)) for one in sizes], adapter.traits.stride)


def box_scale(size: Size, longer_side: float) -> Floats:
    """What to multiply an image's boxes by when it is scaled."""
    return np.divide(scaled(size, longer_side) * 2, size * 2, dtype=np.float32)


def plain_picture(image: Image.Image, adapter: Predictor) -> Image.Image:
    """View 0 of an image that is already open."""
    size = scaled(image.size, adapter.input_side(image.size))
    return placed(
        image, size, canvas_of([size], adapter.traits.stride), smooth=adapter.traits.smooths
    )


class Augmentation:
    """Gives an image `usual` views while images, or objects of its classes, are still few.

    The first five may get more, up to `first`, which then falls off with the number of images.
    """

    def __init__(self, usual: int, first: int = 0) -> None:
        self.usual, self.first, self.images, self.objects = usual, first, 0, Counter[str]()

    def views(self, adapter: Predictor, sample: Sample) -> list[View]:
        few = min([self.images, *(self.objects[name] for name in sample.names)]) < ENOUGH
        self.images += 1
        self.objects.update(sample.names)
        count = max(self.usual, self.first * _FIRST // max(self.images, _FIRST)) if few else 1
        return [view_of(adapter, sample, number) for number in range(count)]

"""Training pictures that never repeat: zoomed, recoloured and mirrored crops, often four to one."""

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_area, clip_boxes_to_image
from torchvision.transforms.functional import pil_to_tensor

from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import open_image
from orthokeep.vision.data.scaling import PADDING, Size, canvas_of, scaled
from orthokeep.vision.models.inference.views import MIRRORING
from orthokeep.vision.models.pytorch.adapter import Adapter
from orthokeep.vision.models.pytorch.tensors import Targets

_MOSAICS = 0.6  # the share of pictures that are made of four images
_ZOOM, _MOSAIC_ZOOM = (0.7, 1.35), (0.5, 1.2)
_STRETCH = (0.86, 1.16)
_LIGHT, _TINT, _SATURATION, _HAZE = (0.67, 1.35), (0.92, 1.08), (0.5, 1.4), (-12, 12)
_LEAST_VISIBLE, _LEAST_SIDE = 0.2, 2  # of its area and in pixels, for an object that a crop cuts
_LONGEST_SIDE = 512  # of a picture. A larger input is trained on crops.
_CACHE_BYTES = 1.5e9  # of decoded images

Place = tuple[int, int, int, int]  # x0, y0, x1, y1


class Mosaics:
    def __init__(self, adapter: Adapter, samples: Sequence[Sample], seed: int) -> None:
        self.adapter, self.rng = adapter, random.Random(seed)
        self.side = side = adapter.input_side(samples[0].size)
        self.canvas = _usual_canvas(samples, side, adapter.traits.stride)
        self._samples = self._shuffled(list(samples))
        kept = int(_CACHE_BYTES / (4 * (_ZOOM[1] * side) ** 2))
        self._image = lru_cache(kept)(self._decoded)

    def batch(self, size: int, *, mosaics: bool) -> tuple[Tensor, list[Targets]]:
        """Images in [0, 1], and the objects in each."""
        made = [self._picture(mosaics and self.rng.random() < _MOSAICS) for _ in range(size)]
        device = self.adapter.device
        images = torch.stack([pil_to_tensor(picture) for picture, _ in made]).to(device) / 255
        return images, [Targets(own.boxes.to(device), own.classes.to(device)) for _, own in made]

    def _picture(self, mosaic: bool) -> tuple[Image.Image, Targets]:
        width, height = self.canvas
        places = [(0, 0, width, height)]
        if mosaic:
            x, y = (round(side * self.rng.uniform(0.25, 0.75)) for side in self.canvas)
            places = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        picture, zoom = Image.new("RGB", self.canvas, (PADDING,) * 3), (_ZOOM, _MOSAIC_ZOOM)[mosaic]
        parts = [self._paste(picture, place, self._factor(zoom)) for place in places]
        return picture, Targets(*map(torch.cat, zip(*parts, strict=True)))

    def _paste(self, picture: Image.Image, place: Place, zoom: float) -> Targets:
        """The next image, or as much of it as fits, somewhere in that place."""
        sample, rng, stretch = next(self._samples), self.rng, self._factor(_STRETCH)
        image, room = self._image(sample), np.subtract(place[2:], place[:2])
        whole = np.multiply(scaled(sample.size, self.side * zoom), (stretch, 1 / stretch))
        whole = whole.round().clip(1).astype(int)
        size = np.minimum(whole, room)
        skipped, corner = (np.array([rng.randint(0, n) for n in f - size]) for f in (whole, room))
        source = np.concatenate([skipped, skipped + size]) / np.tile(whole, 2) * (image.size * 2)
        crop = image.resize(size.tolist(), Image.Resampling.BILINEAR, source.tolist())

        uncut = np.reshape(sample.boxes, (-1, 4)) * np.tile(whole / sample.size, 2)
        moved = torch.tensor(uncut - np.tile(skipped, 2), dtype=torch.float32)
        boxes = clip_boxes_to_image(moved, crop.size[::-1])
        shown = box_area(boxes) >= _LEAST_VISIBLE * box_area(moved)
        shown &= (boxes[:, 2:] - boxes[:, :2]).amin(1) >= _LEAST_SIDE
        for axis in (one for one in self.adapter.traits.mirrors if rng.random() < 0.5):
            crop = crop.transpose(MIRRORING[axis])
            boxes[:, [axis, axis + 2]] = crop.size[axis] - boxes[:, [axis + 2, axis]]
        x, y = (corner + place[:2]).tolist()
        picture.paste(crop.convert("RGB", self._colour_matrix()), (x, y))
        classes = torch.tensor([*map(self.adapter.classes.index, sample.names)], dtype=torch.long)
        return Targets(boxes[shown] + torch.tensor((x, y) * 2), classes[shown])

    def _colour_matrix(self) -> tuple[float, ...]:
        saturation = self.rng.uniform(*_SATURATION)
        gains = self._factor(_LIGHT) * np.array([[self._factor(_TINT)] for _ in "RGB"])
        mixing = gains * (saturation * np.eye(3) + (1 - saturation) / 3)
        return tuple(np.c_[mixing, [self.rng.uniform(*_HAZE)] * 3].flat)

    def _factor(self, limits: tuple[float, float]) -> float:
        return math.exp(self.rng.uniform(*map(math.log, limits)))

    def _decoded(self, sample: Sample) -> Image.Image:
        """No larger than the strongest zoom needs."""
        side = min(self.side * _ZOOM[1], max(sample.size))
        image = open_image(sample.image, side / max(sample.size))
        return image.resize(scaled(sample.size, side), Image.Resampling.BILINEAR)

    def _shuffled(self, samples: list[Sample]) -> Iterator[Sample]:
        while True:
            self.rng.shuffle(samples)
            yield from samples


def _usual_canvas(samples: Sequence[Sample], side: int, stride: int) -> Size:
    """Of the images' mean size, so that a mix of upright and level photos wastes few pixels."""
    mean = np.mean([scaled(sample.size, side) for sample in samples], 0).round()
    width, height = mean.clip(2 * stride, _LONGEST_SIDE)
    return canvas_of([(width, height)], stride)

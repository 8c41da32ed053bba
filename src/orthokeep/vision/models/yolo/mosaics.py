"""Fresh training views of a lesson's photos: cropped, zoomed, mirrored, recoloured and tiled."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orthokeep.arrays import Floats, Indices
from orthokeep.vision.data.boxes import areas, overlaps
from orthokeep.vision.data.scaling import PADDING, opencv

Pixels = NDArray[np.uint8]  # (height, width, 3), in RGB

REFUTED = -1  # as a class: a detection that is known to be false

_ZOOM = 0.7, 1.3
_HUE, _SATURATION, _BRIGHTNESS = 0.015, 0.7, 0.4  # the most that each changes, as a share
_AT_AN_OBJECT = 0.7  # the share of crops that are made to show one
_LEAST_VISIBLE, _SMALLEST = 0.2, 2  # of an object's area, and its pixels across
_TRIES = 5


class Photo(NamedTuple):
    pixels: Pixels
    boxes: Floats
    classes: Indices


class Mosaics:
    def __init__(
        self, size: Sequence[int], rng: np.random.Generator, *, mirror: bool = True
    ) -> None:
        self.width, self.height = size
        self.rng, self.mirror = rng, mirror

    def view(self, photos: Iterator[Photo], *, tiled: bool = False, erased: float = 0) -> Photo:
        """Of the next photo, or if `tiled` the next four.

        The share `erased` of the objects is painted over. What is left around them, such as the
        face under a helmet, then teaches that it is not the object.
        """
        width, height = self.width, self.height
        x, y = (self.rng.uniform(0.25, 0.75, 2) * (width, height)).astype(int)
        tiles = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        canvas = np.full((height, width, 3), PADDING, np.uint8)
        shown = [
            self._paste(self._varied(next(photos), erased), canvas, np.array(tile))
            for tile in (tiles if tiled else [(0, 0, width, height)])
        ]
        return Photo(self._recoloured(canvas), *map(np.concatenate, zip(*shown, strict=True)))

    def _varied(self, photo: Photo, erased: float) -> Photo:
        size = np.array(photo.pixels.shape[1::-1])
        zoomed = np.maximum((size * self.rng.uniform(*_ZOOM)).round(), 1).astype(int)
        pixels = opencv().resize(photo.pixels, zoomed.tolist())
        boxes = (photo.boxes * np.tile(zoomed / size, 2)).astype(np.float32)
        # An object that touches another stays, or that one would be damaged.
        alone = (overlaps(boxes, boxes, of_first=True) > _LEAST_VISIBLE).sum(0) == 1
        gone = alone & (self.rng.random(len(boxes)) < erased)
        for box in boxes[gone]:
            self._erase(pixels, box, boxes)
        if self.rng.random() < 0.5 and self.mirror:
            pixels, boxes[:, [0, 2]] = opencv().flip(pixels, 1), zoomed[0] - boxes[:, [2, 0]]
        return Photo(pixels, boxes[~gone], photo.classes[~gone])

    def _erase(self, pixels: Pixels, box: Floats, objects: Floats) -> None:
        """With a rounded patch from a place that has no object, or else with grey."""
        x0, y0, x1, y1 = box.round().astype(int)
        height, width, _ = (region := pixels[y0:y1, x0:x1]).shape
        room = np.array(pixels.shape[1::-1]) - (width, height) + 1
        patch = np.full_like(region, self.rng.integers(160))
        for x, y in self.rng.integers(room, size=(_TRIES, 2)):
            if not overlaps([x, y, x + width, y + height], objects).any():
                patch = pixels[y : y + height, x : x + width]
        across, down = (np.abs(np.linspace(-1, 1, side)) ** 3 for side in (width, height))
        cover = (5 - 4 * np.cbrt(down[:, None] + across)).clip(0, 1)[..., None]
        region[:] = region * (1 - cover) + patch * cover

    def _paste(self, photo: Photo, canvas: Pixels, tile: Indices) -> tuple[Floats, Indices]:
        size, room = np.array(photo.pixels.shape[1::-1]), tile[2:] - tile[:2]
        offset = self.rng.random(2) * (room - size)
        if len(photo.boxes) and self.rng.random() < _AT_AN_OBJECT:
            middle = self.rng.choice(photo.boxes).reshape(2, 2).mean(0)
            offset = self.rng.uniform(0.15, 0.85, 2) * room - middle
            offset = offset.clip(np.minimum(room - size, 0), np.maximum(room - size, 0))
        corner = tile[:2] + offset.astype(int)
        low, high = np.maximum(corner, tile[:2]), np.minimum(corner + size, tile[2:])
        (x0, y0), (x1, y1) = low - corner, high - corner
        canvas[low[1] : high[1], low[0] : high[0]] = photo.pixels[y0:y1, x0:x1]
        boxes = (photo.boxes + np.tile(corner, 2)).clip(np.tile(low, 2), np.tile(high, 2))
        boxes = boxes.astype(np.float32)
        shown = areas(boxes) > _LEAST_VISIBLE * areas(photo.boxes)
        shown &= (boxes[:, 2:] - boxes[:, :2]).min(1) > _SMALLEST
        return boxes[shown], photo.classes[shown]

    def _recoloured(self, pixels: Pixels) -> Pixels:
        hue, *gains = self.rng.uniform(-1, 1, 3) * (_HUE, _SATURATION, _BRIGHTNESS)
        cv2, levels = opencv(), np.arange(256)
        tables = [(levels + 180 * hue) % 180, *((levels * (1 + one)).clip(0, 255) for one in gains)]
        table = np.stack(tables, -1).astype(np.uint8)[None]
        changed = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), table)
        return cv2.cvtColor(changed, cv2.COLOR_HSV2RGB)

"""How many different items a lesson shows, where one item may come by again and again."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from orthokeep.arrays import Floats
from orthokeep.errors import InputError
from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import open_image

_LEVELS = 4  # of each colour
_SAME_ITEM = 0.88  # the overlap of two histograms, as Bhattacharyya's coefficient
_LOOKING_SIDE, _CROP_SIDE = 400, 32


def distinct_items(samples: Sequence[Sample], classes: Collection[str]) -> dict[str, float]:
    """For each class. Objects with the same colours count as one item, however they are turned."""
    colours = defaultdict[str, list[Floats]](list)
    for sample in (own for one in samples if (own := one.only(classes)).names):
        with suppress(InputError):  # A watched image may be gone by now.
            picture = open_image(sample.image, _LOOKING_SIDE / max(sample.size))
            for name, box in zip(sample.names, sample.boxes, strict=True):
                colours[name].append(_colours(picture, np.array(box) / (sample.size * 2)))
    return {name: _items(np.array(colours[name])) if name in colours else 0 for name in classes}


def _colours(picture: Image.Image, shares: Floats) -> Floats:
    """The roots of a histogram, so that a product of two gives their overlap."""
    x0, y0, x1, y1 = shares.clip(0, 1) * (picture.size * 2)
    crop = picture.resize((_CROP_SIDE, _CROP_SIDE), Image.Resampling.NEAREST, (x0, y0, x1, y1))
    levels = np.asarray(crop).reshape(-1, 3) // (256 // _LEVELS)
    counts = np.bincount(levels @ _LEVELS ** np.arange(3), minlength=_LEVELS**3)
    return np.sqrt(counts / counts.sum())


def _items(colours: Floats) -> float:
    return float((1 / (colours @ colours.T >= _SAME_ITEM).sum(1)).sum())

"""How well a class was learned, from images that were held out, and the threshold that suits it."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from orthokeep.arrays import Floats
from orthokeep.errors import InputError
from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import open_image
from orthokeep.vision.models.saving.records import Quality
from orthokeep.vision.scoring import Scorer

LEAST_OBJECTS = 3  # held out, to say anything

_DEVIATIONS = 1.645  # for a range that holds nine in ten
_BLOCKS = 6  # of images, whose differences show how much neighbours are alike
_UNSEEN = 0.05  # the deviation of F1 between one scene and the next, which no lesson shows
# A few objects show little of a class's variety, and flatter it. So an F1 above the first of these
# is drawn toward it, as by so many more objects.
_MODEST, _MODEST_OBJECTS = 0.6, 8
_WORTH_MORE = 0.08  # how far F1 must be above the held-out one on the learned images
_THRESHOLDS = np.geomspace(0.4, 2.5, 21)  # times the model's
_SMOOTHING = 0.12  # of F1, over the logarithm of a threshold
_LEAST_GAIN = 0.03  # in F1, for a threshold of its own, besides what chance gives

_LEVELS = 4  # of each colour
_SAME_ITEM = 0.88  # the overlap of two histograms, as Bhattacharyya's coefficient
_LOOKING_SIDE, _CROP_SIDE = 400, 32


def quality_of(
    name: str, held_out: Scorer, learned: Scorer, threshold: float, items: float
) -> Quality | None:
    """`items` is how many different ones the held-out objects are. One that recurs counts once."""
    counts = held_out.counts_by_image(name, threshold) if name in held_out.present else None
    if counts is None or counts[:, 2].sum() < LEAST_OBJECTS:
        return None
    right, wrong, real = counts.sum(0).tolist()
    found, items = 2 * right / (right + wrong + real), min(max(items, 1), real)
    f1 = min(found, (items * found + _MODEST_OBJECTS * _MODEST) / (items + _MODEST_OBJECTS))
    (low, _), (_, high) = (_range(one, counts, real / items) for one in (f1, found))
    gap = learned.class_f1(name, threshold) - held_out.class_f1(name, threshold)
    return {
        "f1": f1,
        "low": low,
        "high": high,
        "objects": real,
        "more_labels_help": gap >= _WORTH_MORE,
    }


def _range(f1: float, counts: NDArray[np.int64], repeats: float) -> tuple[float, float]:
    """Wilson's interval for the share of right cases among right, false and missed ones.

    The cases count for fewer where items recur, or blocks of images differ by more than chance.
    """
    right, cases = (
        np.array([block.sum() for block in np.array_split(own, _BLOCKS)])
        for own in (counts[:, 0], counts[:, 1] + counts[:, 2])
    )
    share, found = f1 / (2 - f1), right.sum() / cases.sum()
    scatter = np.square(right - found * cases).sum() * _BLOCKS / (_BLOCKS - 1)
    repeats = max(scatter / (cases.sum() * found * (1 - found) + 1), repeats)
    spread = _DEVIATIONS**2 * repeats / cases.sum()
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    ends = [(share + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1)]
    below, above = (math.hypot(2 * end / (1 + end) - f1, _DEVIATIONS * _UNSEEN) for end in ends)
    return max(f1 - below, 0), min(f1 + above, 1)


def own_threshold(name: str, held_out: Scorer, usual: float) -> float | None:
    """If it gains more than chance would."""
    if not (objects := sum(sample.names.count(name) for sample in held_out.samples)):
        return None
    thresholds = np.minimum(usual * _THRESHOLDS, 0.95)
    f1, logs = np.array([held_out.class_f1(name, at) for at in thresholds]), np.log(_THRESHOLDS)
    merit = _smoothed(f1, logs) - _LEAST_GAIN * logs**2
    gain = merit.max() - held_out.class_f1(name, usual)
    worth = gain > _LEAST_GAIN + 0.5 / math.sqrt(objects)
    return round(float(thresholds[merit.argmax()]), 2) if worth else None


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


def _smoothed(f1: NDArray[np.float64], logs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Over thresholds with these logarithms. Few objects make F1 jagged."""
    kernel = np.exp(-0.5 * ((logs[:, None] - logs) / _SMOOTHING) ** 2)
    return f1 @ kernel / kernel.sum(0)

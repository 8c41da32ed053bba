"""Training batches, with the work that never changes done once."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from orthokeep.vision.data import Sample
from orthokeep.vision.families.detector.backbones import STRIDES
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.families.types import Objects
from orthokeep.vision.inference.features import CACHE_BYTES, FeatureCache
from orthokeep.vision.inference.views import canvas_for, view_of

_MOST_VIEWS = 8

Batch = tuple[list[Tensor], list[Objects]]  # feature maps, and each image's objects
_Key = tuple[int, int]  # sample, view


class Batches:
    """An endless shuffle of a few fixed views of each image, as many as the cache holds.

    The cache keeps a frozen backbone's features in half precision, or a learning backbone's input.
    What does not fit in it is computed again each time.
    """

    def __init__(self, detector: Detector, samples: Sequence[Sample], size: int, seed: int) -> None:
        self.detector, self.samples, self.size, self.seed = detector, samples, size, seed
        self.canvas = canvas_for([sample.size for sample in samples], detector)
        levels = zip(detector.backbone.channels, STRIDES, strict=True)
        per_pixel = (
            sum(2 * n / stride**2 for n, stride in levels) if detector.backbone.frozen else 3
        )
        capacity = int(CACHE_BYTES / (per_pixel * self.canvas[0] * self.canvas[1]))
        self.views = min(max(capacity // len(samples), 1), _MOST_VIEWS)
        self.keys = [(index, view) for index in range(len(samples)) for view in range(self.views)]
        self.repeats = list(_earlier_copies(samples))
        self.cache = FeatureCache(CACHE_BYTES, torch.bfloat16)

    def __iter__(self) -> Iterator[Batch]:
        rng = random.Random(self.seed)
        keys = list(self.keys)
        while True:
            rng.shuffle(keys)
            yield from self.each_once(keys)

    def each_once(self, keys: list[_Key] | None = None) -> Iterator[Batch]:
        keys = keys or self.keys
        for start in range(0, len(keys), self.size):
            yield self._batch(keys[start : start + self.size])

    def _batch(self, keys: list[_Key]) -> Batch:
        detector = self.detector
        views = [
            view_of(detector, self.samples[i], self.repeats[i] * self.views + view, self.canvas)
            for i, view in keys
        ]
        return self.cache.features(detector, views), [view.objects(detector) for view in views]


def _earlier_copies(samples: Sequence[Sample]) -> Iterator[int]:
    """So that an image which is listed again is seen in other views."""
    seen = Counter[Path]()
    for sample in samples:
        yield seen[sample.image]
        seen[sample.image] += 1

"""Training the basic detector from random weights, on a few fixed views of each image."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor
from torch.optim import AdamW

from orthokeep.vision.data import Sample
from orthokeep.vision.devices import mixed_precision
from orthokeep.vision.learning.optimizers import BATCH_SIZE, WEIGHT_DECAY, Muon, minimise
from orthokeep.vision.models.inference.features import CACHE_BYTES, FeatureCache
from orthokeep.vision.models.inference.views import canvas_for, view_of
from orthokeep.vision.models.own.basic import BasicDetector
from orthokeep.vision.models.pytorch.adapter import learning_parameters
from orthokeep.vision.models.pytorch.tensors import Targets

_MOST_VIEWS = 8
_EPOCHS = 12
_SMALL_SET_EPOCHS, _SMALL_SET_IMAGES = 60, 8000  # a small set is repeated, up to either limit
_LEAST_STEPS = 200
_RATE = 5e-3

Batch = tuple[list[Tensor], list[Targets]]  # feature maps, and each image's objects


def steps_for(images: int) -> int:
    seen = max(_EPOCHS * images, min(_SMALL_SET_EPOCHS * images, _SMALL_SET_IMAGES))
    return max(seen // BATCH_SIZE, _LEAST_STEPS)


def fit(detector: BasicDetector, samples: Sequence[Sample], seed: int, steps: int) -> None:
    endless, rest = batches(detector, samples, seed), learning_parameters(detector)
    hidden = [rest.pop(n) for n, p in list(rest.items()) if p.ndim == 4 and ".output." not in n]
    adam = AdamW(rest.values(), weight_decay=WEIGHT_DECAY, fused=True)

    def next_loss() -> Tensor:
        with mixed_precision(detector.device):
            return detector.batch_loss(*next(endless)).mean()

    detector.train()
    minimise(next_loss, [Muon(hidden, WEIGHT_DECAY), adam], _RATE, steps)
    detector.eval()


def batches(detector: BasicDetector, samples: Sequence[Sample], seed: int) -> Iterator[Batch]:
    """An endless shuffle of as many views of each image as the cache holds."""
    canvas = canvas_for([sample.size for sample in samples], detector)
    each = min(max(CACHE_BYTES // (3 * math.prod(canvas)) // len(samples), 1), _MOST_VIEWS)
    views = [
        view_of(detector, sample, copies * each + number, canvas)
        for sample, copies in zip(samples, _earlier_copies(samples), strict=True)
        for number in range(each)
    ]
    cache, rng = FeatureCache(CACHE_BYTES), random.Random(seed)
    while True:
        rng.shuffle(views)
        for start in range(0, len(views), BATCH_SIZE):
            batch = views[start : start + BATCH_SIZE]
            labels = (view.labels(detector.classes) for view in batch)
            yield (
                cache.features(detector, batch),
                [Targets.of(one, detector.device) for one in labels],
            )


def _earlier_copies(samples: Sequence[Sample]) -> Iterator[int]:
    """So that an image which is listed again is seen in other views."""
    seen = Counter[Path]()
    for sample in samples:
        yield seen[sample.image]
        seen[sample.image] += 1

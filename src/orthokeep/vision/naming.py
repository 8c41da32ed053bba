"""Gathering the class statistics from which a frozen backbone's classifier is solved."""

import math
from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

from orthokeep.memory.statistics import Statistics, Tally
from orthokeep.progress import track
from orthokeep.vision.backbones import STRIDES
from orthokeep.vision.data import Sample
from orthokeep.vision.detector import Detector, Objects, pooled
from orthokeep.vision.features import view_features
from orthokeep.vision.losses import jittered
from orthokeep.vision.views import view_of

_LEAST_CELLS = 2
_VIEWS = 2


def empty_tally(detector: Detector, samples: Sequence[Sample]) -> Tally:
    """Small objects are named without the coarsest level, which mostly shows their neighbours."""
    across = median(
        math.sqrt((x1 - x0) * (y1 - y0)) * detector.image_size / max(sample.size)
        for sample in samples
        for x0, y0, x1, y1 in sample.boxes
    )
    channels = detector.backbone.channels
    used = channels if across >= _LEAST_CELLS * STRIDES[-1] else channels[:-1]
    return Tally(len(detector.classes), sum(used))


@torch.no_grad()
def count(tally: Tally, features: Sequence[Tensor], truth: Sequence[Objects], views: int) -> None:
    """Add a batch, in which each image is one of `views` views of its sample."""
    inputs = pooled(features, [jittered(objects.boxes) for objects in truth])
    tally.add(inputs, torch.cat([objects.classes for objects in truth]), views)


def statistics_of(detector: Detector, samples: Sequence[Sample]) -> Statistics:
    tally = empty_tally(detector, samples)
    for sample in track(samples, "Describing classes"):
        views = [view_of(detector, sample, number) for number in range(_VIEWS)]
        count(tally, view_features(detector, views), [v.objects(detector) for v in views], _VIEWS)
    return tally.statistics()

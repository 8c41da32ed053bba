"""Gathering the class statistics from which a frozen backbone's classifier is solved."""

import math
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from orthokeep.core.memory.statistics import TEMPERATURE, Statistics, Tally
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.families.adapter import Objects, Solvable, grow
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.head.rows import fit_rows
from orthokeep.vision.inference.features import view_features
from orthokeep.vision.inference.views import view_of

MOST_VIEWS = 4  # of an image, until there are enough images, and enough objects of its classes
_ENOUGH = 150


class Scarcity:
    """Tells, for each image in turn, whether it is worth several views."""

    def __init__(self) -> None:
        self.images, self.objects = 0, Counter[str]()

    def __call__(self, sample: Sample) -> bool:
        scarce = min([self.images, *(self.objects[name] for name in sample.names)]) < _ENOUGH
        self.images += 1
        self.objects.update(sample.names)
        return scarce


def empty_tally(detector: Solvable, samples: Sequence[Sample]) -> Tally:
    across = median(
        math.sqrt((x1 - x0) * (y1 - y0)) * detector._longer_side(sample.size) / max(sample.size)
        for sample in samples
        for x0, y0, x1, y1 in sample.boxes
    )
    return Tally(len(detector.classes), detector._useful_features(across))


@torch.no_grad()
def count(
    detector: Solvable, tally: Tally, inputs: Any, truth: Sequence[Objects], views: int
) -> None:
    """Add a batch, in which each image is one of `views` views of its sample."""
    described = detector._described(inputs, [objects.boxes for objects in truth])
    tally.add(described, torch.cat([objects.classes for objects in truth]), views)


def tally_of(
    detector: Solvable, samples: Sequence[Sample], earlier: Statistics | None = None
) -> Tally:
    classes, scarce = len(detector.classes), Scarcity()
    tally = Tally.resumed(earlier, classes) if earlier else empty_tally(detector, samples)
    for sample in track(samples, "Describing classes"):
        views = [view_of(detector, sample, n) for n in range(MOST_VIEWS if scarce(sample) else 1)]
        truth = [view.objects(detector) for view in views]
        count(detector, tally, view_features(detector, views), truth, len(views))
    return tally


@torch.no_grad()
def solve(new: Solvable, tally: Tally, old: Solvable, earlier: Statistics) -> None:
    """Set the naming layer of `new`, whose `tally` goes on from the statistics of `old`."""
    layer, known = new._naming_layer, len(old.classes)
    if not earlier.keeps_rows:
        return tally.solve_into(layer, new._damping)
    statistics = tally.statistics()
    free = statistics.counts > F.pad(earlier.counts, (0, len(new.classes) - known))
    start = deepcopy(old._naming_layer)
    grow(start, known, len(new.classes) - known)
    layer.load_state_dict(start.state_dict())
    if free.any():
        solved = nn.utils.skip_init(nn.Linear, statistics.size, len(new.classes))
        tally.solve_into(solved, new._damping)
        for parameter in solved.parameters():
            parameter *= TEMPERATURE
        fit_rows(layer, free, statistics, solved)


def remembered(detector: Solvable, samples: Sequence[Sample], *, self_labelled: bool) -> Statistics:
    """Of a model that is already trained. With enough labels, solved rows are the better ones."""
    tally = tally_of(detector, samples)
    few = bool(tally.counts.min() < _ENOUGH) and not isinstance(detector, Detector)
    return tally.statistics(keeps_rows=self_labelled or few)

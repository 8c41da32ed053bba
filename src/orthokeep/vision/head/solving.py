"""Gathering class statistics, and solving the class head from them."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from orthokeep.core.memory.statistics import TEMPERATURE, Statistics, Tally
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.families.adapter import Adapter, Solvable
from orthokeep.vision.families.growing import grow
from orthokeep.vision.families.types import Objects
from orthokeep.vision.head.rows import fit_rows
from orthokeep.vision.inference.features import view_features
from orthokeep.vision.inference.views import ENOUGH, Augmentation

MOST_VIEWS = 4  # of an image, while there are few


def empty_tally(adapter: Solvable, samples: Sequence[Sample]) -> Tally:
    across = median(
        math.sqrt((x1 - x0) * (y1 - y0)) * adapter.input_side(sample.size) / max(sample.size)
        for sample in samples
        for x0, y0, x1, y1 in sample.boxes
    )
    return Tally(len(adapter.classes), adapter.useful_features(across))


@torch.no_grad()
def count(
    adapter: Solvable, tally: Tally, inputs: Any, truth: Sequence[Objects], views: int
) -> None:
    """Add a batch to the tally. Each of its images is one of `views` views of its sample."""
    described = adapter.box_features(inputs, [objects.boxes for objects in truth])
    classes = torch.cat([objects.classes for objects in truth])
    tally.add(described, classes, views)


def tally_of(
    adapter: Solvable, samples: Sequence[Sample], earlier: Statistics | None = None
) -> Tally:
    classes, augmentation = len(adapter.classes), Augmentation(MOST_VIEWS)
    tally = Tally.resumed(earlier, classes) if earlier else empty_tally(adapter, samples)
    for sample in track(samples, "Describing classes"):
        views = augmentation.views(adapter, sample)
        truth = [view.objects(adapter) for view in views]
        count(adapter, tally, view_features(adapter, views), truth, len(views))
    return tally


@torch.no_grad()
def solve(
    new: Solvable, tally: Tally, old: Solvable, earlier: Statistics, *, trial: bool = False
) -> None:
    """Set the class head of `new`, whose `tally` goes on from the statistics of `old`.

    A `trial` imagines objects with the earlier covariance, since finding the new one's eigenvectors
    takes seconds for a wide head.
    """
    layer, known = new.class_head, len(old.classes)
    if not earlier.keeps_rows:
        return tally.solve_into(layer, new.head_damping)
    if trial:
        means = tally.sums / tally.counts.clamp(min=1e-9)[:, None]
        statistics = replace(earlier, counts=tally.counts.float(), means=means.float())
    else:
        statistics = tally.statistics()
    free = statistics.counts > F.pad(earlier.counts, (0, len(new.classes) - known))
    start = deepcopy(old.class_head)
    grow(start, known, len(new.classes) - known)
    layer.load_state_dict(start.state_dict())
    if free.any():
        solved = nn.utils.skip_init(nn.Linear, statistics.size, len(new.classes))
        tally.solve_into(solved, new.head_damping)
        for parameter in solved.parameters():
            parameter *= TEMPERATURE
        fit_rows(layer, free, statistics, solved)


def updated(
    adapter: Adapter, samples: Sequence[Sample], earlier: Statistics | None
) -> Statistics | None:
    """With the objects of these images too."""
    if not earlier or not (solvable := adapter.solvable()):
        return earlier
    return tally_of(solvable, samples, earlier).statistics(keeps_rows=earlier.keeps_rows)


def statistics_of(
    adapter: Solvable, samples: Sequence[Sample], *, self_labelled: bool
) -> Statistics:
    """Of a model that is already trained. With enough labels, solved rows are the better ones."""
    tally = tally_of(adapter, samples)
    few = bool(tally.counts.min() < ENOUGH) and adapter.trained_elsewhere
    return tally.statistics(keeps_rows=self_labelled or few)

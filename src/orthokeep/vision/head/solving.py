"""Gathering class statistics, and solving the class head from them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any
from zlib import crc32

import numpy as np

from orthokeep.arrays import Floats, with_zeros
from orthokeep.core.memory.statistics import TEMPERATURE, Head, Statistics, Tally
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.families.base import BaseAdapter, Solvable
from orthokeep.vision.families.cells import shifted
from orthokeep.vision.head.rows import fitted_rows
from orthokeep.vision.inference.features import view_features
from orthokeep.vision.inference.views import ENOUGH, Augmentation
from orthokeep.vision.runtime.detections import Labels

MOST_VIEWS = 4  # of an image, while there are few


def empty_tally(adapter: Solvable, samples: Sequence[Sample]) -> Tally:
    across = median(
        math.sqrt((x1 - x0) * (y1 - y0)) * adapter.input_side(sample.size) / max(sample.size)
        for sample in samples
        for x0, y0, x1, y1 in sample.boxes
    )
    return Tally(len(adapter.classes), adapter.useful_features(across))


def count(
    adapter: Solvable, tally: Tally, inputs: Any, truth: Sequence[Labels], views: int
) -> None:
    """Add a batch to the tally. Each of its images is one of `views` views of its sample."""
    features = described(adapter, inputs, [one.boxes for one in truth])
    tally.add(features, np.concatenate([one.classes for one in truth]), views)


def described(adapter: Solvable, inputs: Any, boxes: Sequence[Floats]) -> Floats:
    """The features of boxes that are a little off, as detections will be."""
    return adapter.described(inputs, [shifted(own, _chances(own)) for own in boxes])


def _chances(boxes: Floats) -> Floats:
    """They depend on the first box alone, and only roughly, so every runtime draws the same."""
    seed = crc32(boxes[:1].round().tobytes())
    return np.random.default_rng(seed).random(boxes.shape, np.float32)


def tally_of(
    adapter: Solvable, samples: Sequence[Sample], earlier: Statistics | None = None
) -> Tally:
    classes, augmentation = len(adapter.classes), Augmentation(MOST_VIEWS)
    tally = Tally.resumed(earlier, classes) if earlier else empty_tally(adapter, samples)
    for sample in track(samples, "Describing classes"):
        views = augmentation.views(adapter, sample)
        truth = [view.labels(adapter.classes) for view in views]
        count(adapter, tally, view_features(adapter, views), truth, len(views))
    return tally


def solve(
    new: Solvable, tally: Tally, old: Solvable, earlier: Statistics, *, trial: bool = False
) -> None:
    """Set the class head of `new`, whose `tally` goes on from the statistics of `old`.

    A `trial` imagines objects with the earlier covariance, since finding the new one's eigenvectors
    takes seconds for a wide head.
    """
    more = len(new.classes) - len(old.classes)
    if not earlier.keeps_rows:
        return new.set_head(tally.solved(new.head_damping))
    if trial:
        means = tally.sums / tally.counts.clip(min=1e-9)[:, None]
        statistics = replace(earlier, counts=tally.counts.astype(np.float32), means=means)
    else:
        statistics = tally.statistics()
    head, free = old.head().grown(more), statistics.counts > with_zeros(earlier.counts, more)
    if free.any():
        odds = Head(*(TEMPERATURE * part for part in tally.solved(new.head_damping)))
        head = fitted_rows(head, free, statistics, odds)
    new.set_head(head)


def updated(
    adapter: BaseAdapter, samples: Sequence[Sample], earlier: Statistics | None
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

"""Gathering class statistics, and solving the class head from them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from orthokeep.arrays import with_zeros
from orthokeep.core.memory.statistics import TEMPERATURE, Head, RunningStatistics, Statistics
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.learning.fitted_rows import fitted_rows
from orthokeep.vision.models.inference.features import view_features
from orthokeep.vision.models.inference.views import ENOUGH, Augmentation
from orthokeep.vision.models.protocols import Predictor, Solvable

MOST_VIEWS = 4  # of an image, while there are few


def _no_statistics(adapter: Solvable, samples: Sequence[Sample]) -> RunningStatistics:
    across = median(
        math.sqrt((x1 - x0) * (y1 - y0)) * adapter.input_side(sample.size) / max(sample.size)
        for sample in samples
        for x0, y0, x1, y1 in sample.boxes
    )
    return RunningStatistics(len(adapter.classes), adapter.useful_features(across))


def count(
    adapter: Solvable,
    running: RunningStatistics,
    inputs: Any,
    truth: Sequence[Detections],
    views: int,
) -> None:
    """Add a batch to the sums. Each of its images is one of `views` views of its sample."""
    features = adapter.embeddings(inputs, [one.boxes for one in truth])
    running.add(features, np.concatenate([one.classes for one in truth]), views)


def running_statistics(
    adapter: Solvable, samples: Sequence[Sample], earlier: Statistics | None = None
) -> RunningStatistics:
    classes, augmentation = len(adapter.classes), Augmentation(MOST_VIEWS)
    running = (
        RunningStatistics.resumed(earlier, classes) if earlier else _no_statistics(adapter, samples)
    )
    for sample in track(samples, "Embedding objects"):
        views = augmentation.views(adapter, sample)
        truth = [view.labels(adapter.classes) for view in views]
        count(adapter, running, view_features(adapter, views), truth, len(views))
    return running


def solve(
    new: Solvable,
    running: RunningStatistics,
    old: Solvable,
    earlier: Statistics,
    *,
    trial: bool = False,
) -> None:
    """Set the class head of `new`, whose `running` goes on from the statistics of `old`.

    A `trial` samples objects with the earlier covariance, since finding the new one's eigenvectors
    takes seconds for a wide head.
    """
    more = len(new.classes) - len(old.classes)
    if not earlier.keeps_rows:
        return new.solve_head(running)
    if trial:
        means = running.sums / running.counts.clip(min=1e-9)[:, None]
        statistics = replace(earlier, counts=running.counts.astype(np.float32), means=means)
    else:
        statistics = running.statistics()
    head, free = old.head().grown(more), statistics.counts > with_zeros(earlier.counts, more)
    if free.any():
        odds = Head(*(TEMPERATURE * part for part in running.solved(new.head_damping)))
        head = fitted_rows(head, free, statistics, odds)
    new.set_head(head)


def updated(
    adapter: Predictor, samples: Sequence[Sample], earlier: Statistics | None
) -> Statistics | None:
    """With the objects of these images too."""
    if not earlier or not isinstance(adapter, Solvable):
        return earlier
    return running_statistics(adapter, samples, earlier).statistics(keeps_rows=earlier.keeps_rows)


def statistics_of(
    adapter: Solvable, samples: Sequence[Sample], *, self_labelled: bool
) -> Statistics:
    """Of a model that is already trained. With enough labels, solved rows are the better ones."""
    running = running_statistics(adapter, samples)
    few = bool(running.counts.min() < ENOUGH) and adapter.trained_elsewhere
    return running.statistics(keeps_rows=self_labelled or few)

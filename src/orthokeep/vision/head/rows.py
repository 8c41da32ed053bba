"""Fitting some rows of a classifier to class statistics, while its other rows stay.

This is for rows that were not solved from those statistics. They may know more than the statistics
do, as when a model was trained on thousands of images and remembered from fifty.
"""

import numpy as np
from numpy.typing import NDArray

from orthokeep.arrays import Floats, softmax
from orthokeep.core.memory.statistics import Head, Statistics
from orthokeep.vision.head.lbfgs import minimised

_IMAGINED = 800  # objects of each class that is fitted
_IMAGINED_OF_THE_OTHERS = 8000  # at most, in all
_PENALTY = 3e-3  # on a row's change, with the features at unit variance
_ITERATIONS = 60


def fitted_rows(head: Head, free: NDArray[np.bool_], statistics: Statistics, solved: Head) -> Head:
    """With the `free` rows moved until they claim made-up objects as the `solved` classifier does.

    `solved` gives the log-odds of the classes' Gaussians. The fixed rows act as one output, so how
    they share an object among themselves is left to them.
    """
    seen = statistics.counts > 0
    each = min(_IMAGINED_OF_THE_OTHERS // max(int((seen & ~free).sum()), 1) + 1, _IMAGINED)
    counts = np.where(free, _IMAGINED, each) * seen
    classes = np.arange(len(counts)).repeat(counts)
    objects = statistics.imagine(len(classes))
    objects += statistics.means[classes]
    weights = 1 / (counts[classes] * seen.sum())

    def merged(logits: Floats) -> Floats:
        fixed = [] if free.all() else [_log_sum(logits[:, ~free])]
        return np.column_stack([*fixed, logits[:, free]])

    start, targets, centre = (
        merged(head(objects)),
        softmax(merged(solved(objects))),
        objects.mean(0),
    )
    objects -= centre
    scale = np.linalg.norm(objects) / objects.size**0.5 + 1e-12
    objects /= scale
    change = _descended(objects, start, targets, weights, int(free.sum()))
    rows, (weight, bias) = change[:, :-1] / scale, map(np.copy, head)
    weight[free, : statistics.size] += rows
    bias[free] += change[:, -1] - rows @ centre
    return Head(weight, bias)


def _descended(
    inputs: Floats, start: Floats, targets: Floats, weights: Floats, count: int
) -> Floats:
    """The change of the last `count` outputs' rows, each with its bias at the end."""

    def loss(change: Floats) -> tuple[float, Floats]:
        rows, logits = change[:, :-1], start.astype(np.float64)
        logits[:, -count:] += inputs @ rows.T.astype(inputs.dtype) + change[:, -1]
        entropy = _log_sum(logits) - (targets * logits).sum(1)
        errors = ((softmax(logits) - targets)[:, -count:].T * weights).astype(inputs.dtype)
        gradient = np.column_stack([errors @ inputs + 2 * _PENALTY * rows, errors.sum(1)])
        return entropy @ weights + _PENALTY * np.square(rows).sum(), gradient

    return minimised(loss, np.zeros((count, inputs.shape[1] + 1)), _ITERATIONS)


def _log_sum(logits: Floats) -> Floats:
    """Of each row's exponentials."""
    top = logits.max(1)
    return top + np.log(np.exp(logits - top[:, None]).sum(1))

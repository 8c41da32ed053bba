"""Fitting some rows of a classifier to class statistics, while its other rows stay.

This is for rows that were not solved from those statistics. They may know more than the statistics
do, as when a model was trained on thousands of images and remembered from fifty.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from orthokeep.arrays import Floats, softmax
from orthokeep.core.memory.statistics import Head, Statistics

_IMAGINED = 800  # objects of each class that is fitted
_IMAGINED_OF_THE_OTHERS = 8000  # at most, in all
_PENALTY = 3e-3  # on a row's change, with the features at unit variance
_ITERATIONS = 60

_ARMIJO = 1e-4  # as a share of what the slope promises
_HALVINGS = 30


def fitted_rows(head: Head, free: NDArray[np.bool_], statistics: Statistics, solved: Head) -> Head:
    """With the `free` rows moved until they claim made-up objects as the `solved` classifier does.

    `solved` gives the log-odds of the classes' Gaussians. The fixed rows act as one output, so how
    they share an object among themselves is left to them.
    """
    seen = statistics.counts > 0
    each = min(_IMAGINED_OF_THE_OTHERS // max(int((seen & ~free).sum()), 1) + 1, _IMAGINED)
    counts = np.where(free, _IMAGINED, each) * seen
    classes = np.arange(len(counts)).repeat(counts)
    objects = statistics.sample_offsets(len(classes))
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
    change = _fitted_change(objects, start, targets, weights, int(free.sum()))
    rows, (weight, bias) = change[:, :-1] / scale, map(np.copy, head)
    weight[free, : statistics.size] += rows
    bias[free] += change[:, -1] - rows @ centre
    return Head(weight, bias)


def _fitted_change(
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


def minimised(loss: Callable[[Floats], tuple[float, Floats]], point: Floats, steps: int) -> Floats:
    """L-BFGS, for a convex `loss` that gives its value and its gradient at a point.

    scipy's would add a third to what a device has to install.
    """
    (value, gradient), pairs = loss(point), list[tuple[Floats, Floats]]()
    for _ in range(steps):
        move = -_newton_direction(gradient, pairs)
        for _ in range(_HALVINGS):
            lower, next_gradient = loss(point + move)
            if lower < value + _ARMIJO * np.vdot(gradient, move):
                break
            move = move / 2
        else:
            break
        if np.vdot(move, turn := next_gradient - gradient) > 0:
            pairs.append((move, turn))
        point, value, gradient = point + move, lower, next_gradient
    return point


def _newton_direction(gradient: Floats, pairs: list[tuple[Floats, Floats]]) -> Floats:
    """By the curvature that each past move, and the gradient's turn along it, have shown."""
    if not pairs:
        return gradient / max(np.abs(gradient).sum(), 1)
    direction, shares = gradient.copy(), []
    for move, turn in reversed(pairs):
        shares.append(np.vdot(move, direction) / np.vdot(move, turn))
        direction -= shares[-1] * turn
    direction *= np.vdot(*pairs[-1]) / np.vdot(pairs[-1][1], pairs[-1][1])
    for (move, turn), share in zip(pairs, reversed(shares), strict=True):
        direction += (share - np.vdot(turn, direction) / np.vdot(move, turn)) * move
    return direction

"""L-BFGS for a convex loss. scipy's would add a third to what a device has to install."""

from collections.abc import Callable

import numpy as np

from orthokeep.arrays import Floats

_ENOUGH_FALL = 1e-4  # as a share of what the slope promises
_HALVINGS = 30


def minimised(loss: Callable[[Floats], tuple[float, Floats]], point: Floats, steps: int) -> Floats:
    """`loss` gives the value and the gradient at a point."""
    (value, gradient), pairs = loss(point), list[tuple[Floats, Floats]]()
    for _ in range(steps):
        move = -_newton_direction(gradient, pairs)
        for _ in range(_HALVINGS):
            lower, next_gradient = loss(point + move)
            if lower < value + _ENOUGH_FALL * np.vdot(gradient, move):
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

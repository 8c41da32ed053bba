"""Adding components to a mixture of Gaussians, each where it explains the most.

The points are whitened, so a component is only a mean. With over a thousand features, the mean of a
few points is close to each of them by chance alone. So no point is ever compared with a mean that
holds itself, or a near copy of itself, as the same item in another frame is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Floats, Indices

_COPY_COSINE = 0.5
_COPY_DISCOUNT = 0.75  # so n copies weigh as much as the fourth root of n
_OUTLIER = 1.5  # times the usual squared distance, beyond which a point loses weight
_STARTS, _NEIGHBOURS, _ROUNDS = 60, 10, 10
_TEMPERATURE = 0.01  # as a share of the usual squared distance; the features are not Gaussian
_SHARES = (0.01, 0.3)  # the least and the most prior weight of a component
_EXPLAINED = 0.7  # the weight that a component's points lose for the next ones


class Component(NamedTuple):
    members: Indices  # the most typical first
    gain: float  # the share by which it lowers the mean squared distance of all points
    weight: float  # of its members, in which copies count for little


def components(
    points: Floats, known: Floats, counts: Floats, weights: Floats, frames: Indices, least: int
) -> Iterator[Component]:
    """Beside the `known` means, the best first. Each has at least `least` members.

    A known mean of few objects, by `counts`, is off by chance. Putting that right is no gain.
    """
    centre = known.mean(0)
    points, known = points - centre, known - centre
    distances = np.square(known).sum(1) - 2 * points @ known.T  # less each point's own square
    distances -= np.median(distances.min(1) + np.square(points).sum(1)) / counts
    residuals, nearest = points - known[distances.argmin(1)], distances.min(1)
    lengths = np.linalg.norm(residuals, axis=1) + 1e-9
    cosines, usual = residuals @ residuals.T / np.outer(lengths, lengths), np.median(lengths) ** 2
    copies = (cosines > _COPY_COSINE) | np.eye(len(points), dtype=bool)
    apart = (~copies & (frames[:, None] != frames)).astype(np.float32)
    plain, weights = weights, weights / copies.sum(1, dtype=np.float32) ** _COPY_DISCOUNT
    weights *= np.minimum(_OUTLIER * usual / lengths**2, 1)
    products, starts = points @ points.T * apart, _starts(cosines * apart, copies, weights)
    total = weights.sum()
    while True:
        shares = starts  # (points, components), all of which are fitted side by side
        for _ in range(_ROUNDS):
            own = shares * weights[:, None] + 1e-9
            along, others = products @ own, apart @ own + 1e-12
            squares = (own * along).sum(0) / (own * others).sum(0)  # of each mean's length
            closer = (nearest[:, None] - squares + 2 * along / others) / usual
            prior = (own.sum(0) / weights.sum()).clip(*_SHARES)
            odds = closer / (2 * _TEMPERATURE) + np.log(len(known) * prior / (1 - prior))
            shares = (1 + np.tanh(odds / 2)) / 2
        gains = weights @ (shares * closer) / total * ((shares > 0.5).sum(0) >= least)
        if gains[best := gains.argmax()] <= 0:
            return
        member, own = shares[:, best], shares[:, best] * weights
        typical = (cosines * apart) @ own / (apart @ own + 1e-12) * member * plain**0.2
        order = np.argsort(-typical)
        yield Component(order[member[order] > 0.5], float(gains[best]), float(own.sum()))
        nearest = nearest - usual * closer[:, best].clip(min=0)
        weights = weights * (1 - _EXPLAINED * member)


def _starts(cosines: Floats, copies: Floats, weights: Floats) -> Floats:
    """The densest neighbourhoods that do not repeat each other."""
    neighbours = np.argsort(-cosines, 1)[:, :_NEIGHBOURS]
    closeness = np.take_along_axis(cosines, neighbours, 1) * weights[neighbours]
    starts, covered = list[Floats](), np.zeros(len(weights), bool)
    for point in np.argsort(-closeness.mean(1) * weights**0.5):
        if not covered[point] and len(starts) < _STARTS:
            starts.append(np.zeros(len(weights), np.float32))
            starts[-1][[point, *neighbours[point]]] = 1
            covered[neighbours[point, : _NEIGHBOURS // 2]] = True
            covered |= copies[point] > 0
    return np.stack(starts, 1)

"""The masses over a span of time, reconciled so that every node's balance closes.

Each node estimates for itself, so their sums differ a little. Weighted least squares on the scales'
own sums gives the totals. The nodes' estimates decide only what the scales leave open, and then
how each total divides into materials.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.plant.description import Feed
from orthokeep.twin.messages import Status
from orthokeep.twin.run.logbook import Logbook

_YIELDING = 30.0  # by which an estimate's deviation is widened beside the scales
# The share of an estimate's deviation that does not average out: a material's, and a total's.
_LASTING, _LASTING_IN_ALL = 0.7, 0.25
_SOUND_GAIN = 0.01  # by which a sound scale may be off
_FIXED = 1e-6  # a deviation in kg, of what must not move
_POINTS = 20  # along a belt


class Total(NamedTuple):
    """What entered a node. Each array has its materials in turn, and last all together."""

    kilograms: Floats
    deviations: Floats
    factors: Floats  # by which the estimates of its steps are corrected to add up to that
    covered: float  # the share of the time with readings: of its own scale, if it has one


class _Sums(NamedTuple):
    kilograms: Floats
    deviations: Floats
    weighed: tuple[float, float]  # all together, and its deviation, as far as a scale tells
    kept: Floats  # by which what it holds has grown
    covered: float


class Totals(dict[str, Total]):
    """By node."""

    def __init__(self, book: Logbook) -> None:
        lasts = (own[-1] for own in book.statuses.values() if own)
        self.materials = [*dict.fromkeys(name for one in lasts for name in one.flows)]
        self.seconds = sum(end - start for start, end in book.runs())
        sums = [self._sums(book, name) for name in book.layout.nodes]
        inflows, balances, passing = _network(book)
        found, deviations, weighed, kept, covered = map(np.array, zip(*sums, strict=True))
        kept, each = kept[passing], np.eye(len(self.materials))
        totals = _closest(inflows, weighed[:, 0], weighed[:, 1], balances, kept[:, -1])
        parts = _closest(
            np.vstack([np.kron(inflows, each), np.kron(inflows, each.sum(0))]),
            np.r_[found[:, :-1].ravel(), totals],
            np.r_[deviations[:, :-1].ravel(), 0 * totals],
            np.kron(balances, each),
            kept[:, :-1].ravel(),
        )
        closed = np.c_[parts[: -len(totals)].reshape(len(totals), -1), totals]
        factors = np.divide(closed, found, np.ones_like(found), where=found > 0)
        deviations = np.hypot(deviations, _SOUND_GAIN * closed)
        self.update(
            zip(book.layout.nodes, map(Total, closed, deviations, factors, covered), strict=True)
        )

    def sum(self, nodes: Iterable[str]) -> Floats:
        return np.sum([self[name].kilograms for name in nodes], 0)

    def _sums(self, book: Logbook, node: str) -> _Sums:
        statuses, scale = book.estimates(node), book.layout.nodes[node].scale
        seconds, bands = np.array([*map(book.seconds_of, statuses)]), self._bands(statuses)
        masses, doubts = np.moveaxis(bands * seconds[:, None, None], 2, 0)
        if not 0 < seconds.sum() > self.seconds - book.step / 2:  # The node was silent at times.
            masses, doubts = (
                one * self.seconds / max(seconds.sum(), 1) for one in (masses, doubts)
            )
        lasting = np.square([*[_LASTING] * len(self.materials), _LASTING_IN_ALL])
        deviations = np.sqrt(lasting * doubts.sum(0) ** 2 + (1 - lasting) * (doubts**2).sum(0))
        weighed = masses[:, -1].sum(), _YIELDING * deviations[-1]
        read = np.array([bool(one.reading) for one in statuses], bool)
        if read.any() and not any(_has_a_wrong_gain(one) for one in statuses):
            values, noise = _zeroed(statuses, book.statuses[node]).T * seconds[read]
            unread = np.square(doubts[~read, -1]).sum()
            weighed = values.sum() + masses[~read, -1].sum(), (noise @ noise + unread) ** 0.5
        told = read if scale else np.array([one.time in book.measured for one in statuses], bool)
        covered = seconds[told].sum() * (not book.blind) / max(book.end - book.start, 1e-9)
        return _Sums(masses.sum(0), deviations, weighed, self._kept(book, node), covered)

    def _bands(self, statuses: list[Status]) -> Floats:
        """(steps, materials and all together, 2)"""
        rows = [
            [*(one.flows.get(n, (0, 0)) for n in self.materials), one.total] for one in statuses
        ]
        return np.reshape(rows, (-1, len(self.materials) + 1, 2))

    def _kept(self, book: Logbook, node: str) -> Floats:
        """A belt holds what entered during its delay. A single snapshot shows a steady state."""
        delay, statuses = book.layout.nodes[node].lag(), book.statuses[node]
        if not (delay and statuses) or self.seconds <= book.step:
            return np.zeros(len(self.materials) + 1)
        moments = np.array(book.runs())[..., None] - delay * (np.arange(_POINTS) + 0.5) / _POINTS
        steps = np.searchsorted([one.time for one in statuses], moments, "right") - 1
        flows = self._bands([statuses[max(step, 0)] for step in steps.ravel()])[..., 0]
        starts, ends = delay * flows.reshape(*moments.shape, -1).mean(2).sum(0)
        return ends - starts


def _has_a_wrong_gain(status: Status) -> bool:
    return "scale" in status.flagged and bool(status.reading)


def _zeroed(statuses: list[Status], known: list[Status]) -> Floats:
    """The readings with their deviations. The first stop also tells the zero before it."""
    first = next((one.zero for one in known if one.zero is not None), 0)
    zeros = (first if one.zero is None else one.zero for one in statuses)
    return np.array(
        [
            (s.reading[0] - zero, s.reading[1])
            for s, zero in zip(statuses, zeros, strict=True)
            if s.reading
        ]
    )


def _network(book: Logbook) -> tuple[Floats, Floats, list[int]]:
    """From the streams' masses to each node's inflow, and to what those with exits keep."""
    nodes, names = book.layout.nodes, [*book.layout.nodes]
    streams = [("", name) for name, node in nodes.items() if isinstance(node, Feed)]
    streams += [(name, target) for name, node in nodes.items() for target in node.targets()]
    outflows, inflows = np.array(streams).T[:, None] == np.array(names)[:, None]
    passing = [place for place, name in enumerate(names) if nodes[name].targets()]
    return 1.0 * inflows, (1.0 * inflows - outflows)[passing], passing


def _closest(
    rows: Floats, values: Floats, deviations: Floats, rules: Floats, sums: Floats
) -> Floats:
    """`rows @ x`, as near to the values as `rules @ x = sums` allows, and with none below zero."""
    start = np.linalg.lstsq(rules, sums, rcond=None)[0]
    free = np.linalg.svd(rules)[2][np.linalg.matrix_rank(rules) :].T
    least = _FIXED * max(deviations.max(), 1)
    weights = 1 / np.maximum(deviations, least)
    for _ in range(len(values)):
        system, wanted = weights[:, None] * (rows @ free), weights * (values - rows @ start)
        found = rows @ (start + free @ np.linalg.lstsq(system, wanted, rcond=None)[0])
        if not (below := (found < -least) & (weights < 1 / least)).any():
            break
        values, weights = np.where(below, 0, values), np.where(below, 1 / least, weights)
    return found.clip(min=0)

"""A run's figures as a shift report gives them: what to do, the outlets, and the balance."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.plant.description import KG_PER_SECOND, Feed, Outlet
from orthokeep.twin.control.set_points import is_within
from orthokeep.twin.messages import Band, Outlook, Status
from orthokeep.twin.run.logbook import Logbook
from orthokeep.twin.run.totals import Totals

_WORTH_MOVING = 0.02  # of a set-point's range
_WORTH_GAINING = 5e-4  # in the loss, from all set-points together
_POSSIBLE = 0.3  # the chance of a fault
_OFF_ZERO = 0.01  # of a scale's largest flow
_SPAN = 30  # seconds
_BLIND = 0.035  # the resolution of a scale's gain, beyond which a fault of 15% goes unnoticed


class Advice(NamedTuple):
    name: str
    now: float
    advised: float
    moves: bool
    gain: str
    note: str


class ScaleState(NamedTuple):
    name: str
    text: str
    tone: str  # bad, fair or good
    to_check: bool


class Product(NamedTuple):
    name: str
    purity: Band | None
    recovery: Band | None
    wants: list[str]
    below_limit: bool
    outlooks: list[Outlook]  # as run, and as advised


class FlowError(TypedDict):
    """Of the estimate at a simulated camera, as the root mean square over half minutes, in kg/s."""

    node: str
    material: str
    flow: float  # the true mean
    before: float  # from when the material came until its first lesson
    after: float  # since then


def advice(book: Logbook) -> list[Advice]:
    """Money is shared out among the set-points as the drop in the loss is."""
    last, rows = book.last(), []
    benefits = sum(one for status in last.values() for one in status.benefits.values())
    money = revenue_gain(book)
    for name, status in last.items():
        for key, advised in status.set_points.items():
            now, point = status.as_run.get(key, advised), book.layout.nodes[name].points()[key]
            far = is_within(point, now) and abs(advised - now) > _WORTH_MOVING * (
                point.max - point.min
            )
            moves, own = far and benefits > _WORTH_GAINING, status.benefits.get(key, 0)
            if money is None:
                gain = f"{100 * own:+.1f} points"
            else:
                gain = f"{money * own / (benefits or 1):+,.0f} {book.layout.twin.currency} an hour"
            note = f"held: {status.held}" if status.held else status.limited or ""
            rows.append(
                Advice(f"{name}.{key}", now, advised, moves, " ".join(gain.split()) * moves, note)
            )
    return rows


def revenue_gain(book: Logbook) -> float | None:
    """In an hour. None if the plant has no prices."""
    pairs = [status.outlooks for status in book.last().values() if status.outlooks]
    gain = sum((advised.revenue or 0) - (now.revenue or 0) for now, advised in pairs)
    return gain if book.layout.prices() else None


def scales(book: Logbook) -> list[ScaleState]:
    return [_scale_state(book, status) for status in book.last().values() if status.gain]


def _scale_state(book: Logbook, status: Status) -> ScaleState:
    assert status.gain
    (gain, deviation), check, name = status.gain, status.check, f"{status.node}.scale"
    off = f"{abs(gain - 1):.0%} too {'much' if gain > 1 else 'little'}"
    if "scale" in status.flagged:
        flags = [
            (t, one.text)
            for t, _, one in book.events()
            if one.kind == "flagged" and one.text.startswith(name)
        ]
        since = f", flagged at {book.clock.short(flags[-1][0])}" if flags else ""
        if flags and flags[-1][1].endswith("stuck"):
            return ScaleState(name, f"is stuck{since}, and is left out", "bad", True)
        text = f"reads {off} (±{196 * deviation:.0f} points){since}; its readings are corrected"
        return ScaleState(name, text, "bad", True)
    if status.node in status.suspects or (check and check.chance > _POSSIBLE):
        chance = f"; the chance is {check.chance:.0%}" if check else ""
        return ScaleState(name, f"may be faulty{chance}", "fair", True)
    own, unit = book.advised(status.node), book.layout.twin.unit
    if not any("scale" in one.residuals for one in book.statuses[status.node][-20:]):
        return ScaleState(name, "has given no readings lately", "fair", len(own) > 20)
    if status.zero and abs(status.zero) > max(
        _OFF_ZERO * max(one.total[0] for one in own), (status.noise or 0) / 2
    ):
        text = f"reads {status.zero / KG_PER_SECOND[unit]:.2g} {unit} on an empty belt"
        return ScaleState(name, f"{text}; that is taken off its readings", "fair", True)
    if not check:
        return ScaleState(name, "has not been checked yet", "", False)
    if check.resolution > _BLIND:
        return ScaleState(
            name, "cannot be checked well: the balances would miss a small fault", "", False
        )
    return ScaleState(name, "agrees with the plant", "good", False)


def band_of(mean: float, deviation: float, most: float = math.inf) -> tuple[float, float]:
    """In which it lies with 95% probability."""
    return max(mean - 1.96 * deviation, 0), min(mean + 1.96 * deviation, most)


def feeds(book: Logbook) -> list[str]:
    return [name for name, node in book.layout.nodes.items() if isinstance(node, Feed)]


def downtime(book: Logbook) -> float:
    """The seconds in which every feed stood still."""
    first, *others = ({one.time: one for one in _stopped(book, name)} for name in feeds(book))
    return sum(book.seconds_of(one) for t, one in first.items() if all(t in own for own in others))


def _stopped(book: Logbook, feed: str) -> Iterator[Status]:
    """With the steps before the stop had shown what its scale reads of nothing."""
    own = book.estimates(feed)
    zero = next((one.zero for one in own if one.zero is not None), math.nan)
    nothing = _OFF_ZERO * max((one.total[0] for one in own), default=0)
    return (s for s in own if s.stopped or (s.reading and abs(s.reading[0] - zero) < nothing))


def products(book: Logbook, totals: Totals) -> list[Product]:
    outlets = {n: node for n, node in book.layout.nodes.items() if isinstance(node, Outlet)}
    rows, last = [], book.last()

    def mass(nodes: list[str], materials: Floats) -> Band:
        parts = np.reshape([totals[one][:2] for one in nodes], (-1, 2, len(materials) + 1))
        own = parts[..., :-1] * materials
        return float(own[:, 0].sum()), float(np.linalg.norm(own[:, 1]))

    for name, node in outlets.items():
        wanted = 1.0 * np.isin(totals.materials, node.wants)
        good, purity, recovery = mass([name], wanted), None, None
        if node.wants:
            purity = _share(good, mass([name], 1 - wanted))
            recovery = _share(good, mass([one for one in outlets if one != name], wanted))
        low = purity is not None and purity[0] < (node.min_purity or 0)
        outlooks = last[name].outlooks if name in last else []
        rows.append(Product(name, purity, recovery, node.wants, low, outlooks))
    return rows


def _share(part: Band, rest: Band) -> Band | None:
    if not (whole := part[0] + rest[0]):
        return None
    return part[0] / whole, math.hypot(rest[0] * part[1], part[0] * rest[1]) / whole**2


def flow_errors(book: Logbook) -> list[FlowError]:
    """For each material that a camera has learned."""
    lessons = {
        (node, name): time for time, node, one in book.events()[::-1] for name in one.materials
    }
    errors: list[FlowError] = []
    for (node, name), learned in sorted(lessons.items()):
        spans, flows = defaultdict[tuple[bool, float], list[float]](list), list[float]()
        for status in book.estimates(node):
            if (true := book.true_flows(status).get(name, 0)) or flows:
                span = status.time >= learned, (status.time - learned) // _SPAN
                spans[span].append(status.flows.get(name, (0, 0))[0] - true)
                flows.append(true)
        squares = [[fmean(own) ** 2 for key, own in spans.items() if key[0] == n] for n in (0, 1)]
        if all(squares):
            before, after = (fmean(own) ** 0.5 for own in squares)
            errors.append(
                FlowError(node=node, material=name, flow=fmean(flows), before=before, after=after)
            )
    return errors


def to_do(book: Logbook) -> Iterator[str]:
    for one in advice(book):
        if one.moves:
            note = f" ({one.note})" if one.note else ""
            change = f"from {one.now:.3g} to {one.advised:.3g}"
            yield f"Change {one.name} {change}, for {one.gain}{note}."
        elif not is_within(point := book.layout.points()[one.name], one.now):
            bounds = f"{point.min:g} to {point.max:g}"
            yield f"Check {one.name}: it is {one.now:.4g}, outside its range of {bounds}."
    yield from (f"Check {one.name}: it {one.text}." for one in scales(book) if one.to_check)
    yield from (f"Check {name}: it disagrees with the plant." for name in other_flags(book))


def other_flags(book: Logbook) -> list[str]:
    """Of cameras and models."""
    return [name for name in book.flagged() if not name.endswith(".scale")]

"""A run's figures as a shift report gives them: what to do, the outlets, and the balance."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple, TypedDict

from orthokeep.plant.description import Feed, Outlet
from orthokeep.twin.messages import Outlook, Status
from orthokeep.twin.run.logbook import Logbook

_WORTH_MOVING = 0.02  # of a set-point's range
_WORTH_GAINING = 5e-4  # in the loss, from all set-points together
_POSSIBLE = 0.3  # the chance of a fault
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
    tonnes: float
    purity: float | None
    recovery: float | None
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
            far = abs(advised - now) > _WORTH_MOVING * (point.max - point.min)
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
    if not any("scale" in one.residuals for one in book.statuses[status.node][-20:]):
        return ScaleState(name, "has given no readings lately", "fair", len(book.periods) > 20)
    if not check:
        return ScaleState(name, "has not been checked yet", "", False)
    if check.resolution > _BLIND:
        return ScaleState(
            name, "cannot be checked well: the balances would miss a small fault", "", False
        )
    return ScaleState(name, "agrees with the plant", "good", False)


def tonnes(book: Logbook, node: str) -> Counter[str]:
    """By material."""
    masses = Counter[str]()
    for status in book.estimates(node):
        masses.update({name: flow * book.step / 1000 for name, (flow, _) in status.flows.items()})
    return masses


def fed(book: Logbook) -> Counter[str]:
    feeds = (name for name, node in book.layout.nodes.items() if isinstance(node, Feed))
    return sum((tonnes(book, name) for name in feeds), Counter())


def products(book: Logbook) -> list[Product]:
    supply, rows = fed(book), []
    for name, node in book.layout.nodes.items():
        if isinstance(node, Outlet):
            own = tonnes(book, name)
            wanted, given = (sum(masses[one] for one in node.wants) for masses in (own, supply))
            purity = wanted / own.total() if node.wants and own.total() else None
            low = purity is not None and purity < (node.min_purity or 0)
            outlooks = [one for status in book.statuses[name][-1:] for one in status.outlooks]
            recovery = wanted / given if given else None
            rows.append(Product(name, own.total(), purity, recovery, node.wants, low, outlooks))
    return rows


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
    yield from (f"Check {one.name}: it {one.text}." for one in scales(book) if one.to_check)
    yield from (f"Check {name}: it disagrees with the plant." for name in other_flags(book))


def other_flags(book: Logbook) -> list[str]:
    """Of cameras and models."""
    return [name for name in book.flagged() if not name.endswith(".scale")]

"""The twin on the paper's plant, without the camera.

python benchmarks/twin.py [fusion] [control] [speed]
"""

import sys
import time
from collections import Counter, defaultdict
from functools import cache
from statistics import fmean, median
from unittest.mock import patch

import numpy as np
import torch
from common import SEEDS, print_table, spread

from orthokeep.plant.layout import Layout, Outlet, read_layout
from orthokeep.plant.simulator.belt import SPEED, Belt
from orthokeep.plant.simulator.items import Placed
from orthokeep.plant.simulator.simulation import Plant
from orthokeep.twin.run.run import operate
from orthokeep.twin.run.sources import Simulated
from orthokeep.twin import Twin

PAPER = read_layout()
STEP, SECONDS = PAPER.twin.step, 600
POINTS = {(n, key): p for n, node in PAPER.nodes.items() for key, p in node.points().items()}
POOR = (5.0, 1.0, 0.15, 1.0)
FEEDS = {
    "usual": PAPER.nodes["feed"].rates,
    "changed": {"bottle": 9.0, "cup": 5.0, "paper_ball": 3.0, "paper_roll": 3.0, "can": 8.0},
}


def varied(**nodes: dict) -> Layout:
    plant = PAPER.model_dump()
    plant["nodes"] = {name: node | nodes.get(name, {}) for name, node in plant["nodes"].items()}
    return Layout.model_validate(plant)


def fused(noise: float, seed: int) -> tuple[float, float, float]:
    """The fall in the error where there is a scale, and the shares that the bands hold."""
    layout = varied(**{n: {"scale": {"noise": noise}} for n, o in PAPER.nodes.items() if o.scale})
    source, twin = Simulated(layout, seed), Twin(layout)
    raw, errors, totals, materials = defaultdict(list), [], [], []
    for period in range(1, SECONDS // STEP + 1):
        for reading in (inputs := source.until(period * STEP)):
            if reading.scale is not None:
                raw[reading.node, reading.time // STEP].append(reading.scale)
        for name, status in twin.step(period, inputs).items():
            source.adjust(name, status.set_points)
            if truth := source.truth.get(at := (name, status.time // STEP)):
                total, (mean, deviation) = sum(truth.values()), status.total
                errors += [(mean - total, fmean(raw[at]) - total)] if at in raw else []
                totals.append(abs(mean - total) <= 1.96 * deviation)
                materials += [abs(m - truth[n]) <= 1.96 * s for n, (m, s) in status.flows.items()]
    ours, theirs = np.sqrt(np.square(errors).mean(0))
    return 100 * (1 - ours / theirs), 100 * fmean(totals), 100 * fmean(materials)


def fusion() -> None:
    rows = []
    for noise in (0.01, 0.03, 0.1):
        runs = [fused(noise, seed) for seed in SEEDS]
        rows.append([noise, *(f"{spread(own, 1)}%" for own in zip(*runs, strict=True))])
    print_table(["noise, kg/s", "less error", "totals in the band", "materials in it"], rows)


def _dropped(_: Belt, items: list, second: int) -> list[Placed]:
    """Where an object lies on a belt does not change its exit, and is slow to find."""
    return [Placed(item, (second + 0.5) * SPEED, 0, 0, False) for item in items]


@cache
def true_loss(feed: str, values: tuple[float, ...], seconds: int, seed: int) -> float:
    plant, masses = Plant(varied(feed={"rates": FEEDS[feed]}), seed), defaultdict(Counter)
    plant.set_points = dict(zip(POINTS, values, strict=True))
    with patch.object(Belt, "land", _dropped):
        for _ in range(seconds):
            for name, items in plant.step().entered.items():
                for item in items:
                    masses[name][item.name] += item.mass
    loss = 0.0
    for name, node in PAPER.nodes.items():
        if isinstance(node, Outlet) and node.wants:
            wanted, fed = (sum(masses[at][one] for one in node.wants) for at in (name, "feed"))
            loss += node.purity * (1 - wanted / (masses[name].total() + 1e-9))
            loss += node.recovery * (1 - wanted / fed)
    return loss


def searched(feed: str) -> tuple[float, ...]:
    """A compass search, with the same random numbers for every trial."""
    best = tuple(point.value for point in POINTS.values())
    for share in (0.24, 0.12, 0.06, 0.03):
        before = None
        while best != before:
            before = best
            for index, p in enumerate(POINTS.values()):
                moves = (best[index] + way * share * (p.max - p.min) for way in (0, -1, 1))
                values = (round(min(max(value, p.min), p.max), 6) for value in moves)
                trials = [(*best[:index], value, *best[index + 1 :]) for value in values]
                best = min(trials, key=lambda trial: true_loss(feed, trial, 1500, 100))
    return best


def steered(seed: int) -> list[tuple[float, ...]]:
    """The set-points just before the feed changes, and as long after."""
    poor = {
        name: {key: point.model_dump() | {"value": value}}
        for ((name, key), point), value in zip(POINTS.items(), POOR, strict=True)
    }
    layout = varied(feed={"changes": [{"at": SECONDS, "rates": FEEDS["changed"]}]}, **poor)
    run = list(operate(layout, Twin(layout), Simulated(layout, seed), 2 * SECONDS))
    ends = run[len(run) // 2 - 1], run[-1]
    return [tuple(end[name].set_points[key] for name, key in POINTS) for end in ends]


def control() -> None:
    ours, rows = [steered(seed) for seed in SEEDS], []
    best = {feed: searched(feed) for feed in FEEDS}
    cases = [("usual", "poor", POOR), ("changed", "poor", POOR), ("changed", "old", best["usual"])]
    for feed, title, start in cases:
        first, least, *found = (
            true_loss(feed, values, 10_000, 200)
            for values in (start, best[feed], *(own[feed == "changed"] for own in ours))
        )
        closed = spread((100 * (first - loss) / (first - least) for loss in found), 1)
        rows.append([feed, title, f"{first:.3f}", spread(found), f"{least:.3f}", f"{closed}%"])
    print_table(["feed", "from", "loss", "the twin's", "the search's", "distance closed"], rows)
    print("\nThe search's set-points:", best, "\nThe twin's:", np.round(ours, 2).tolist())


def side_by_side(copies: int) -> Layout:
    plant = PAPER.model_dump()
    plant["nodes"] = {
        f"{name}{copy}": plant["nodes"][name]
        | {key: f"{target}{copy}" for key, target in node.routes().items()}
        for copy in range(copies)
        for name, node in PAPER.nodes.items()
    }
    return Layout.model_validate(plant)


def speed() -> None:
    start = time.perf_counter()
    list(operate(PAPER, Twin(PAPER), Simulated(PAPER, 0), SECONDS))
    pace = SECONDS / (time.perf_counter() - start)
    layouts, times = [side_by_side(1), side_by_side(10)], [[], []]
    pairs = [(Simulated(layout, 0), Twin(layout)) for layout in layouts]
    for period in range(1, 31):
        for (source, twin), own in zip(pairs, times, strict=True):
            inputs, start = source.until(period * STEP), time.perf_counter()
            twin.step(period, inputs)
            own.append(time.perf_counter() - start)
    small, large = map(median, times)
    row = [f"{pace:.0f}×", f"{1000 * small:.0f} ms", f"{large / small:.1f}×"]
    print_table(["real time, with the simulator", "a period", "at ten times the nodes"], [row])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ["fusion", "control", "speed"]:
        {"fusion": fusion, "control": control, "speed": speed}[part]()

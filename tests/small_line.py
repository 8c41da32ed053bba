"""A plant that is described by tables, and logs of it that owe nothing to the simulator."""

import csv
import math
from datetime import datetime, timedelta

import numpy as np

from orthokeep.twin import Reading, Sample, Twin

SCALES = ("feed", "belt", "product", "reject", "fines")
FEED = np.array([1.2, 0.8])  # kg/s of glass and of stone
STEP = 30

PLANT = """
version = 1
[materials]
glass = {}
stone = {}
[twin]
step = 30
[nodes.feed]  # from the bunker
type = "feed"
expected = { glass = 1.2, stone = 0.8 }
scale = { noise = 0.02, every = 10 }
to = "screen"
[nodes.screen]
type = "custom"
to = { through = "fines", on = "belt" }
splits = { glass = { through = 0.2 }, stone = { through = 0.4 } }
[nodes.fines]
type = "outlet"
scale = { noise = 0.02, every = 10 }
[nodes.belt]
type = "conveyor"
delay = 30
scale = { noise = 0.02, every = 10 }
to = "sorter"
[nodes.sorter]
type = "custom"
to = { eject = "product", drop = "reject" }
set_points.air = { value = 2, min = 1, max = 5 }
over.air = [1, 2, 3, 4, 5]
splits.glass.eject = [0.38, 0.62, 0.82, 0.92, 0.97]
splits.stone.eject = [0.03, 0.06, 0.12, 0.23, 0.4]
[nodes.product]
type = "outlet"
scale = { noise = 0.02, every = 10 }
wants = ["glass"]
[nodes.reject]
type = "outlet"
scale = { noise = 0.02, every = 10 }
"""


def ejected(air):
    return np.array([1 / (1 + math.exp(1.5 - air)), 1 / (1 + math.exp(4.3 - 0.78 * air))])


def purity(air, shares=ejected):
    product = FEED * [0.8, 0.6] * shares(air)
    return product[0] / product.sum()


def flows(seconds, air=lambda _: 2, running=lambda _: True, shares=ejected):
    """For each ten seconds, the set-point and the true kg/s into each scale's node."""
    rng, on_the_belt = np.random.default_rng(0), [np.zeros(2, int)] * 3
    for time in range(0, seconds, 10):
        objects = rng.poisson(500 * FEED * running(time) * (1 + 0.05 * rng.normal()))
        fines = rng.binomial(objects, [0.2, 0.4])
        on_the_belt.append(objects - fines)
        product = rng.binomial(arriving := on_the_belt.pop(0), shares(air(time)))
        counts = objects, on_the_belt[-1], product, arriving - product, fines
        yield time, air(time), {name: own / 500 for name, own in zip(SCALES, counts, strict=True)}


def logged(truth, gain=lambda *_: 1, scales=SCALES, sorted_at=()):
    """Readings, and a hand sort of each of some nodes in every five minutes."""
    rng, inputs = np.random.default_rng(1), []
    for place, (time, air, own) in enumerate(truth):
        inputs.append(Reading(node="sorter", time=time, set_points={"air": air}))
        for name in scales:
            value = gain(name, time) * own[name].sum() + 0.02 * rng.normal()
            inputs.append(Reading(node=name, time=time, scale=round(value, 4)))
        for name in sorted_at if time % 300 == 200 else ():
            glass, stone = sum(10 * one[2][name] for one in truth[place - 5 : place + 1])
            masses = {"glass": glass, "stone": stone}
            inputs.append(Sample(node=name, start=time - 50, end=time + 10, masses=masses))
    return inputs


def followed(path, inputs):
    """Each period's statuses."""
    twin, by_period = Twin(path, advisory=True), {}
    for one in inputs:
        time = one.time if isinstance(one, Reading) else one.end - 1
        by_period.setdefault(int(time // STEP) + 1, []).append(one)
    return [twin.step(period, own) for period, own in by_period.items()]


def stamp(seconds):
    return datetime(2026, 3, 2, 6) + timedelta(seconds=seconds)


def as_rows(inputs):
    """Of a wide table, with its header."""
    columns, rows = [*(f"{name}.scale" for name in SCALES), "sorter.air"], {}
    for one in (one for one in inputs if isinstance(one, Reading)):
        name = "sorter.air" if one.set_points else f"{one.node}.scale"
        rows.setdefault(one.time, {})[name] = one.set_points.get("air", one.scale)
    return [["time", *columns], *([stamp(t), *map(own.get, columns)] for t, own in rows.items())]


def sorts_as_rows(inputs):
    rows = [["node", "start", "end", "material", "mass"]]
    for one in (one for one in inputs if isinstance(one, Sample)):
        rows += [[one.node, stamp(one.start), stamp(one.end), *own] for own in one.masses.items()]
    return rows


def saved(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path

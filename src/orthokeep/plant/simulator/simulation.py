"""The running plant, a second at a time."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orthokeep.errors import InputError
from orthokeep.plant.layout import Conveyor, Custom, Feed, Junction, Layout, MagneticSorter, Siever
from orthokeep.plant.simulator import curves
from orthokeep.plant.simulator.belt import SPEED, Belt
from orthokeep.plant.simulator.items import Item, Placed

_WANDER_SECONDS = 30
_LOAD_SECONDS = 5
_SIDES = (0.01, 0.35)  # so that an object fits on a belt


@dataclass(frozen=True)
class Second:
    """What happened in one second."""

    time: int
    entered: dict[str, list[Item]]  # by node; for a feed, what it gave
    landed: dict[str, list[Placed]]  # by conveyor


def _check(layout: Layout) -> None:
    """A twin can follow more plants than can be simulated."""
    for name, node in layout.nodes.items():
        if isinstance(node, Custom):
            raise InputError(
                f"{layout.path}: nodes.{name}.type: a custom machine cannot be simulated"
            )
        if node.scale and node.scale.noise is None:
            raise InputError(f"{layout.path}: nodes.{name}.scale.noise: the simulator needs it")
    for name, material in layout.materials.items():
        for key in ("length", "width"):
            if not _SIDES[0] <= (getattr(material, key) or 0) <= _SIDES[1]:
                raise InputError(
                    f"{layout.path}: materials.{name}.{key}: the simulator takes "
                    f"{_SIDES[0]} to {_SIDES[1]} metres"
                )


class Plant:
    """Every object is followed from its feed to an outlet, so mass is conserved."""

    def __init__(self, layout: Layout, seed: int) -> None:
        _check(layout)
        self.layout = layout
        self.time = 0
        self.set_points = {
            (name, key): point.value
            for name, node in layout.nodes.items()
            for key, point in node.points().items()
        }
        # A generator for each node, so that turning one machine does not change the feed.
        generators = np.random.default_rng(seed % 2**64).spawn(len(layout.nodes))
        self._rng = dict(zip(layout.nodes, generators, strict=True))
        self._order = layout.order()
        self._belts = {name: Belt(rng) for name, rng in self._rng.items()}
        self._due: dict[tuple[int, str], list[Item]] = defaultdict(list)
        self._flow: dict[str, float] = {}
        self._wander: dict[tuple[str, str], float] = {}

    def adjust(self, node: str, key: str, value: float) -> None:
        """Move a set-point, within its bounds."""
        if (node, key) not in self.set_points:
            raise InputError(f"the plant has no set-point {node}.{key}")
        bounds = getattr(self.layout.nodes[node], key)
        self.set_points[node, key] = min(max(value, bounds.min), bounds.max)

    def mass_under_way(self) -> float:
        return sum(item.mass for items in self._due.values() for item in items)

    def step(self) -> Second:
        second = Second(self.time, {}, {})
        for name in self._order:
            node = self.layout.nodes[name]
            items = second.entered[name] = self._due.pop((self.time, name), [])
            match node:
                case Feed():
                    items += self._feed(name, node)
                    self._due[self.time, node.to] += items
                case Conveyor():
                    second.landed[name] = self._belts[name].land(items, self.time)
                    for placed in second.landed[name]:
                        arrival = math.floor(placed.along / SPEED + node.delay)
                        self._due[arrival, node.to].append(placed.item)
                case Siever() | MagneticSorter():
                    self._separate(name, node, items)
                case Junction():
                    self._due[self.time, node.to] += items
        self.time += 1
        return second

    def _feed(self, name: str, feed: Feed) -> list[Item]:
        rng, items = self._rng[name], []
        memory = math.exp(-1 / _WANDER_SECONDS)
        for material, rate in feed.rates_at(self.time).items():
            before = self._wander.get((name, material), rng.normal())
            now = memory * before + math.sqrt(1 - memory**2) * rng.normal()
            self._wander[name, material] = now
            count = rng.poisson(rate * math.exp(feed.variation * now - feed.variation**2 / 2))
            items += [
                Item.draw(material, self.layout.materials[material], rng) for _ in range(count)
            ]
        return items

    def _separate(self, name: str, node: Siever | MagneticSorter, items: Sequence[Item]) -> None:
        mass = sum(item.mass for item in items)
        flow = self._flow.get(name, mass)
        self._flow[name] = flow + (mass - flow) / _LOAD_SECONDS
        load, targets = self._flow[name] / node.capacity, node.targets()
        for item in items:
            if isinstance(node, Siever):
                chances = curves.sieve(item.size, node.cuts, self.set_points[name, "speed"], load)
            else:
                field, wear = self.set_points[name, "field"], node.wear
                if wear and self.time >= wear.at and field > wear.above:
                    field *= 1 - wear.loses
                chances = curves.magnet(item.material.magnetic, item.mass, field, load)
            self._due[self.time, targets[self._rng[name].choice(len(targets), p=chances)]].append(
                item
            )

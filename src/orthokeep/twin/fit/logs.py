"""A recording as the blocks that a running twin's nodes would send."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orthokeep.arrays import Floats
from orthokeep.plant.description import SetPoint
from orthokeep.twin.calibration.unknowns import Unknowns
from orthokeep.twin.calibration.zeros import zeroed, zeros_in
from orthokeep.twin.control.set_points import is_within
from orthokeep.twin.estimate.feeds import usual_flows
from orthokeep.twin.estimate.observations import STUCK_READINGS, mean_over
from orthokeep.twin.gaussians import tensor, zeros
from orthokeep.twin.machines import machine_of
from orthokeep.twin.materials import catalogue
from orthokeep.twin.messages import Band, Block
from orthokeep.twin.run.recordings import Recorded

LEAST_SHARE = 0.01  # so that the data can overrule a first guess of none

_MOVED = 0.05  # of its range, by which a set-point may move within a block
_TIMES = 6  # in a block, at which a set-point is looked up
_ROUNDS = 20  # of a loop


class Logs(NamedTuple):
    blocks: dict[int, dict[str, Block]]  # in which no set-point moved, or was out of its range
    set_points: dict[str, dict[str, Tensor]]  # by machine, with a value for each block
    loads: dict[str, Tensor]  # the mean flows into each machine


def logs_of(unknowns: Unknowns, recorded: Recorded) -> Logs:
    plant, topology, seconds = unknowns.plant, unknowns.topology, unknowns.topology.block
    numbers = np.arange(math.ceil(recorded.start / seconds), math.floor(recorded.end / seconds) + 1)
    within, steady = (np.arange(_TIMES) + 0.5) / _TIMES, np.ones(len(numbers), bool)
    values: dict[str, dict[str, Tensor]] = {name: {} for name in unknowns.machines}
    for name, machine in unknowns.machines.items():
        times = (numbers[:, None] + within) * seconds + topology.arrivals[name]
        for key, point in machine.points().items():
            own = _held(recorded.series.get(f"{name}.{key}", {}), point, times)
            steady &= np.ptp(own, axis=1) <= _MOVED * (point.max - point.min)
            steady &= [is_within(point, one) for one in own.mean(1)]
            values[name][key] = tensor(own.mean(1).clip(point.min, point.max))
    set_points = {
        name: {key: one[steady] for key, one in own.items()} for name, own in values.items()
    }
    kept: list[int] = numbers[steady].tolist()
    shares, loads = _first_shares(unknowns, set_points, len(kept))
    names, blocks = [*plant.materials], {number: dict[str, Block]() for number in kept}
    for name, node in unknowns.nodes.items():
        means = _means(unknowns, name, recorded, kept)
        basis = (
            unknowns.bases[name](set_points[name]).expand(len(kept), -1) if name in shares else None
        )
        for place, number in enumerate(kept) if node.scale or name in shares else ():
            block = Block(node=name, number=number, materials=names, scale=means[place])
            if basis is not None:
                block.shares, block.basis = shares[name][place], basis[place]
            blocks[number][name] = block
    return Logs(zeroed(blocks, zeros_in(blocks)), set_points, loads)


def _held(series: Mapping[float, float], point: SetPoint, times: Floats) -> Floats:
    """Each value holds until the next."""
    own, values = np.array(sorted(series.items()) or [(0, point.value)]).T
    return values[(own.searchsorted(times, "right") - 1).clip(min=0)]


def _means(
    unknowns: Unknowns, name: str, recorded: Recorded, numbers: list[int]
) -> list[Band | None]:
    scale, seconds = unknowns.nodes[name].scale, unknowns.topology.block
    series = recorded.series.get(f"{name}.scale", {})
    if not scale or len(times := sorted(series)) < 2:
        return [None] * len(numbers)
    changes = [abs(series[a] - series[b]) for a, b in pairwise(times) if series[a] != series[b]]
    noise, means = scale.noise or 0.7 * median(changes or [0]) + 1e-4, []
    held = {one.time for one in recorded.readings if one.held and one.node == name}
    for number in numbers:
        start = number * seconds + unknowns.topology.arrivals[name]
        first, last = bisect_left(times, start - scale.every), bisect_left(times, start + seconds)
        recent = {series[time] for time in times[max(last - STUCK_READINGS, 0) : last]}
        stuck = last >= STUCK_READINGS and len(recent) == 1 and recent != {0}
        stuck = stuck and times[last - 1] not in held
        own = {time: series[time] for time in times[first:last]}
        means.append(None if stuck else mean_over(own, scale.every, noise, start, start + seconds))
    return means


def _first_shares(
    unknowns: Unknowns, set_points: Mapping[str, Mapping[str, Tensor]], count: int
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By the plant file's own tables and models, at the expected flows. And those flows' means."""
    plant, materials = unknowns.plant, [*catalogue(unknowns.plant).values()]
    machines = {
        name: own for name in unknowns.machines if (own := machine_of(plant, name, materials))
    }
    flows = {name: zeros(count, len(materials)) for name in unknowns.nodes}
    leaving = {
        edge: zeros(count, len(materials))
        for name in flows
        for edge in unknowns.topology.exits[name]
    }
    shares = {}
    for name in sorted(flows, key=unknowns.topology.depths.__getitem__) * _ROUNDS:
        fed = usual_flows(feed.expected, materials) if (feed := unknowns.feeds.get(name)) else 0
        flows[name] = sum(
            (leaving[one] for one in unknowns.topology.inlets[name]), 0 * flows[name] + fed
        )
        if name in machines:
            shares[name] = machines[name](flows[name], set_points[name], materials)
        for place, edge in enumerate(unknowns.topology.exits[name]):
            leaving[edge] = flows[name] * (shares[name][:, place] if name in machines else 1)
    floored = {name: torch.clamp(own, min=LEAST_SHARE) for name, own in shares.items()}
    return floored, {name: flows[name].mean(0) for name in machines}

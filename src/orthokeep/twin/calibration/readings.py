"""Blocks and hand sorts as rows, each of which is one number that was measured."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.twin.calibration.unknowns import Unknowns
from orthokeep.twin.gaussians import identity, tensor
from orthokeep.twin.materials import Properties, lumpiness
from orthokeep.twin.messages import Band, Block, Sample

Blocks = Mapping[int, Mapping[str, Block]]  # by number and by node

_FINEST_MASS = 0.002  # kg, that a balance tells
_IDLE = 4.0  # standard deviations, within which a sum of readings is nothing
_UNSTEADY = 0.6  # the change from one block to the next, as a share, from which one is not used
_LEAST_SWING = 0.1


class _Row(NamedTuple):
    block: int  # its place among those that are used
    node: int
    material: int  # or −1 for all together
    value: float
    variance: float
    scale: int = -1  # its place among the scales
    sort: int = -1  # its place among the hand sorts
    mismatch: float = 0  # in 1/s: the variance of lumps that a hand sort and its block do not share


class Readings(NamedTuple):
    numbers: list[int]  # of the blocks in which material flowed steadily
    swings: Tensor  # for each of those, the change in the total flow around it, as a share
    block: Tensor  # This and the rest have an entry for each row. See `_Row`.
    node: Tensor
    mask: Tensor  # (rows, materials)
    value: Tensor
    variance: Tensor
    scale: Tensor
    sort: Tensor
    mismatch: Tensor


def readings_of(
    unknowns: Unknowns, materials: Sequence[Properties], blocks: Blocks, samples: Sequence[Sample]
) -> Readings | None:
    """None if nothing has flowed."""
    swings = _swings(blocks)
    numbers, names = [*swings], [one.name for one in materials]
    rows = [
        row
        for place, number in enumerate(numbers)
        for block in blocks[number].values()
        for row in _of_block(unknowns, names, place, block)
    ]
    for index, sample in enumerate(samples):
        if (number := block_of(unknowns, sample)) in swings:
            rows += _of_sample(unknowns, materials, sample, index, numbers.index(number))
    if not rows:
        return None
    block, node, material, value, variance, scale, sort, mismatch = tensor(rows).T
    masks = torch.cat([identity(len(names)), tensor([[1] * len(names)])])
    return Readings(
        numbers,
        tensor([*swings.values()]),
        *(block.long(), node.long(), masks[material.long()], value, variance),
        *(scale.long(), sort.long(), mismatch),
    )


def block_of(unknowns: Unknowns, sample: Sample) -> int:
    """The number of the one that holds its middle."""
    middle = (sample.start + sample.end) / 2 - unknowns.topology.arrivals[sample.node]
    return math.floor(middle / unknowns.topology.block)


def scales_in(blocks: Blocks) -> dict[int, dict[str, Band]]:
    return {n: {k: one.scale for k, one in own.items() if one.scale} for n, own in blocks.items()}


def _swings(blocks: Blocks) -> dict[int, float]:
    """Balances hold only while the flow is about steady, so stops and starts are left out."""
    read, swings = scales_in(blocks), {}
    for number, own in sorted(read.items()):
        total, noise = sum(m for m, _ in own.values()), math.hypot(*(s for _, s in own.values()))
        if (own and total < _IDLE * noise) or not all(b.in_range for b in blocks[number].values()):
            continue
        changes = [_LEAST_SWING]
        for other in (read.get(number - 1, {}), read.get(number + 1, {})):
            if (here := sum(own[name][0] for name in own if name in other)) > 0:
                changes.append(abs(sum(other[name][0] for name in own if name in other) / here - 1))
        if max(changes) < _UNSTEADY:
            swings[number] = max(changes)
    return swings


def _of_block(unknowns: Unknowns, names: list[str], place: int, block: Block) -> Iterator[_Row]:
    node = unknowns.places[block.node]
    if block.scale and block.node in unknowns.scales:
        mean, deviation = block.scale
        yield _Row(place, node, -1, mean, deviation**2, unknowns.scales.index(block.node))
    for name, (mean, deviation) in block.camera.items():
        if name in names:
            yield _Row(place, node, names.index(name), mean, deviation**2)


def _of_sample(
    unknowns: Unknowns, materials: Sequence[Properties], sample: Sample, index: int, place: int
) -> Iterator[_Row]:
    topology, seconds = unknowns.topology, sample.end - sample.start
    start = block_of(unknowns, sample) * topology.block + topology.arrivals[sample.node]
    shared = min(sample.end, start + topology.block) - max(sample.start, start)
    mismatch = 1 / seconds + 1 / topology.block - 2 * shared / (seconds * topology.block)
    for number, material in enumerate(materials):
        if (mass := sample.masses.get(material.name)) is not None:
            error = (unknowns.plant.twin.weighing_noise * mass + _FINEST_MASS) / seconds
            # A flow that is thought to be next to nothing may still bring a few objects.
            few = float(
                lumpiness(tensor([min(mass, 3 * material.mass) / seconds]), [material], seconds)
            )
            node = unknowns.places[sample.node]
            yield _Row(place, node, number, mass / seconds, error**2 + few / 2, -1, index, mismatch)

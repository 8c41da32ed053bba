"""Which rows of a network's yaml a lesson copies or reads, found from their strides."""

from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orthokeep.vision.models.yolo.checkpoint import Network

Maps = dict[int, Tensor]  # outputs, by their row

# The student copies the backbone's stage of this stride. Copying coarser layers did not help it.
_MIDDLE = 16


class Layout(NamedTuple):
    strides: list[int]  # of every row before the head
    levels: list[int]  # the rows that the head reads
    backbone: list[int]  # for each of those, the backbone's last row of that stride
    copied: list[int]  # the rows of which the student has its own
    taps: list[int]  # the rows that the vetoes read, which share one stride

    @classmethod
    @torch.no_grad()
    def of(cls, network: Network) -> "Layout":
        side, layers = 2 * int(network.stride.max()), network.model[:-1]
        maps = run(layers, {-1: next(network.parameters()).new_zeros(1, 3, side, side)})
        # YOLOv9e has rows that give a tuple of maps.
        strides = [round(side / maps[layer.i][0].shape[-1]) for layer in layers]
        levels, depth = sources(network.model[-1]), len(network.yaml["backbone"])
        own = sorted(strides[row] for row in levels)
        middle = max([own[0], *(stride for stride in own if stride <= _MIDDLE)])
        runs = [[*rows] for _, rows in groupby(range(len(layers)), strides.__getitem__)]
        runs = [rows for rows in runs if strides[rows[0]] == middle]
        first = max((rows[0] for rows in runs if rows[0] < depth), default=depth)

        needed = {row for row in levels if strides[row] <= middle}
        for layer in layers[::-1]:
            if layer.i in needed:
                needed |= {row for row in sources(layer) if row >= 0 and strides[row] <= middle}
        copied: list[int] = []
        for row in sorted(row for row in needed if row >= first):
            if [*layers[row].parameters()] or not set(sources(layers[row])).isdisjoint(copied):
                copied.append(row)
        deepest = {stride: row for row, stride in enumerate(strides[:depth])}
        backbone = [deepest.get(strides[row], row) for row in levels]
        taps = [rows[-1] for rows in runs if rows[0] >= first and rows[-1] in needed]
        return cls(strides, levels, backbone, copied, taps)

    @property
    def taught_levels(self) -> list[int]:
        """The places in `levels` that the student repeats: the first of each stride."""
        own = [self.strides[row] for row in self.levels]
        return sorted(map(own.index, set(own)))


def sources(layer: Any) -> list[int]:
    """The rows that it reads. The image is row −1."""
    given = [layer.f] if isinstance(layer.f, int) else layer.f
    return [row if row >= 0 else layer.i + row for row in given]


def run(layers: Iterable[Any], given: Mapping[int, Tensor]) -> Maps:
    """`given`, and each layer's output in the place of its row."""
    maps = dict(given)
    for layer in layers:
        inputs = [maps[row] for row in sources(layer)]
        maps[layer.i] = layer(inputs[0] if isinstance(layer.f, int) else inputs)
    return maps

"""Where the boxes and arrows of a flow sheet go. Material runs from top to bottom."""

from functools import cache
from typing import NamedTuple

from orthokeep.twin.topology import Topology

WIDTH, HEIGHT = 168, 42  # of a box, in pixels
_ACROSS, _DOWN, _LANE, _MARGIN = 186, 68, 14, 18


class FlowSheet(NamedTuple):
    size: tuple[int, int]
    boxes: dict[str, tuple[int, int]]  # the top left corner of each node's
    arrows: list[tuple[str, bool]]  # an SVG path, and whether it leads back


def flow_sheet(topology: Topology) -> FlowSheet:
    """The longest branch goes straight on. An edge that skips or returns runs down the margin."""
    edges, depths = [edge for own in topology.exits.values() for edge in own], topology.depths
    around = [edge for edge in edges if depths[edge.target] != depths[edge.source] + 1]
    left = _MARGIN + _LANE * len(around)

    @cache
    def length(name: str) -> int:
        onward = (one.target for one in topology.exits[name] if one not in topology.returns)
        return 1 + max(map(length, onward), default=0)

    columns: dict[str, int] = {}
    for depth in range(topology.depth + 1):
        above = {
            name: min((columns[one.source] for one in own if one not in around), default=0)
            for name, own in topology.inlets.items()
            if depths[name] == depth
        }
        free = 0
        for name in sorted(above, key=lambda name: (above[name], -length(name))):
            columns[name] = max(above[name], free)
            free = columns[name] + 1
    boxes = {
        name: (left + _ACROSS * at, _MARGIN + _DOWN * depths[name]) for name, at in columns.items()
    }
    arrows = []
    for edge in edges:
        (x0, y0), (x1, y1) = boxes[edge.source], boxes[edge.target]
        x0, y0, x1 = x0 + WIDTH // 2, y0 + HEIGHT, x1 + WIDTH // 2
        if edge in around:
            lane = left - _LANE * (around.index(edge) + 1)
            path = f"M{x0 - 40} {y0}v7H{lane}V{y1 - 14}H{x1 - 40}V{y1}"
        else:
            path = f"M{x0} {y0}v11H{x1}V{y1}"
        arrows.append((path, edge in topology.returns))
    size = (
        max(x for x, _ in boxes.values()) + WIDTH + _MARGIN,
        2 * _MARGIN + _DOWN * topology.depth + HEIGHT,
    )
    return FlowSheet(size, boxes, arrows)

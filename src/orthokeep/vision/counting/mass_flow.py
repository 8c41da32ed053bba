"""The mass-flow sensor: from detections on a belt to kilograms a second.

Each frame holds one second of belt, and the next frame begins at its right edge.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from orthokeep.errors import InputError
from orthokeep.vision.data.sample import Box

_EDGE = 0.012  # of the frame's width: a box that ends this near the edge may go on beyond it
_SAME_LANE = 0.5  # of the shorter box's height, that two halves of one object share
_LEAST_RECALL = 0.05

Detected = Sequence[tuple[str, Box]]  # one frame's classes and boxes


@dataclass(frozen=True)
class Material:
    """What turns a count of one class into a mass."""

    mass: float  # of one object, in kg
    spread: float = 0.0  # its standard deviation
    precision: float = 1.0  # the detector's, on validation images
    recall: float = 1.0


class Flow(NamedTuple):
    rate: float  # kg/s
    deviation: float  # its standard deviation


class _Piece(NamedTuple):
    name: str
    start: float  # seconds since the first frame began
    end: float
    top: float
    bottom: float


def mass_flow(
    frames: Iterable[Detected], width: int, materials: Mapping[str, Material], slices: int = 1
) -> Iterator[dict[str, Flow]]:
    """Each material's flow for each of the `slices` of each frame, in order of time.

    An object counts once, where its middle is, also when a frame's edge cuts it in two. So a
    frame's flows come once the next frame is in.
    """
    if slices < 1:
        raise InputError(f"the slices must be at least 1, not {slices}")
    waiting: list[_Piece] = []
    second = -1
    for second, detected in enumerate(frames):
        if unknown := {name for name, _ in detected} - materials.keys():
            raise InputError(f"no mass is given for the class {min(unknown)!r}")
        pieces = [
            _Piece(name, second + x0 / width, second + x1 / width, y0, y1)
            for name, (x0, y0, x1, y1) in detected
        ]
        waiting = _joined(waiting, pieces, second)
        if second:
            yield from _flows(waiting, second - 1, materials, slices)
        waiting = [piece for piece in waiting if piece.start + piece.end >= 2 * second]
    if second >= 0:
        yield from _flows(waiting, second, materials, slices)


def _joined(before: list[_Piece], after: list[_Piece], edge: int) -> list[_Piece]:
    """Both frames' objects, with the halves that meet at the edge made one."""

    def shared(pair: tuple[_Piece, _Piece]) -> float:
        overlap = min(p.bottom for p in pair) - max(p.top for p in pair)
        return overlap / min(p.bottom - p.top for p in pair) if overlap > 0 else 0

    cut = product(
        [piece for piece in before if piece.end >= edge - _EDGE],
        [piece for piece in after if piece.start <= edge + _EDGE],
    )
    single, whole = [*before, *after], []
    for left, right in sorted(cut, key=shared, reverse=True):
        if shared((left, right)) >= _SAME_LANE and left in single and right in single:
            single.remove(left)
            single.remove(right)
            larger = max(left, right, key=lambda piece: piece.end - piece.start)
            whole.append(larger._replace(start=left.start, end=right.end))
    return single + whole


def _flows(
    pieces: list[_Piece], second: int, materials: Mapping[str, Material], slices: int
) -> Iterator[dict[str, Flow]]:
    counts = Counter(
        (math.floor(((p.start + p.end) / 2 - second) * slices), p.name) for p in pieces
    )
    for index in range(slices):
        yield {name: _flow(counts[index, name], m, slices) for name, m in materials.items()}


def _flow(count: int, material: Material, slices: int) -> Flow:
    """The uncertainty has three sources: the objects' masses, false detections and misses."""
    recall = max(material.recall, _LEAST_RECALL)
    false = count * (1 - material.precision)
    missed = (count + 1 / slices) * (1 - recall) / recall  # also where nothing was seen
    square = material.mass**2 + material.spread**2
    variance = count * material.spread**2 + (false + missed) * square
    return Flow(count * material.mass * slices, math.sqrt(variance) * slices)

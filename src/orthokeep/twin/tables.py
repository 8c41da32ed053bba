"""A machine that is described by a table of splits."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from orthokeep.plant.description import Separator
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.materials import Properties


class SplitTable:
    """Between its rows it follows a smooth curve that never overshoots, and beyond them it is flat.

    A material that it lacks splits as the average one.
    """

    def __init__(self, node: Separator) -> None:
        self._shares = {name: tensor(node.shares(name)) for name in node.splits}
        self._over = next(((key, tensor(values)) for key, values in node.over.items()), None)

    def __call__(
        self, flows: Tensor, set_points: Mapping[str, Tensor], materials: Sequence[Properties]
    ) -> Tensor:
        average = torch.stack([*self._shares.values()]).mean(0)
        rows = torch.stack([self._shares.get(one.name, average) for one in materials], 2)
        if self._over:
            rows = _interpolated(self._over[1], rows, set_points[self._over[0]]).clamp(min=0)
        return (rows / rows.sum(1, keepdim=True)).expand(len(flows), -1, -1)


def _interpolated(knots: Tensor, rows: Tensor, at: Tensor) -> Tensor:
    """Cubic pieces, whose slope at a knot is the harmonic mean of the chords on either side."""
    widths = knots.diff()[:, None, None]
    chords = rows.diff(dim=0) / widths
    before, after = torch.cat([chords[:1], chords]), torch.cat([chords, chords[-1:]])
    slopes = (2 * before * after / (before + after)).where(before * after > 0, 0)
    at = at.clamp(knots[0], knots[-1])
    piece = (torch.searchsorted(knots, at.detach().contiguous()) - 1).clamp(0, len(widths) - 1)
    t = (at - knots[piece])[:, None, None] / widths[piece]
    bend = (1 - t) * (slopes[piece] - chords[piece]) - t * (slopes[piece + 1] - chords[piece])
    return rows[piece] + widths[piece] * t * (chords[piece] + (1 - t) * bend)

"""The finder: a linear layer that finds the classes which lessons have added.

A locator has learned to ignore what had no label, and that is what a new class usually is. But its
box at a cell on such an object is about right. So for each added class, the finder says at which
cells to believe the box, and how to adjust it.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.vision.families.cells import STRIDES, Located

_SMALLEST_SIDE = 2.0  # pixels
_MOST_STRETCH = 3.0  # as a logarithm


class Rows(NamedTuple):
    """The finder's weights for some classes. The last feature is a constant 1."""

    scores: Tensor  # (classes, levels, features + 1)
    shifts: Tensor  # (classes, levels, features + 1, 4)
    trust: Tensor  # (classes,): the share of the locator's objectness in a class's confidence


class Finder(nn.Module):
    """Its rows are for the model's last classes. Until one is solved, it repeats the locator."""

    scores: Tensor
    shifts: Tensor
    trust: Tensor
    objects: Tensor  # (classes,): from how many a row was solved

    def __init__(self, features: int) -> None:
        super().__init__()
        row = (0, len(STRIDES), features + 1)
        for name, shape in (("scores", row), ("shifts", (*row, 4)), ("trust", 0), ("objects", 0)):
            self.register_buffer(name, torch.zeros(shape))

    @property
    def count(self) -> int:
        return int(self.trust.shape[0])

    def grow(self, more: int) -> None:
        for name, old in list(self.named_buffers()):
            new = old.new_full((more, *old.shape[1:]), float(name == "trust"))
            setattr(self, name, torch.cat([old, new]))

    def blend(self, which: Tensor, rows: Rows, objects: Tensor) -> None:
        """Average new rows with those at `which`, each weighted by its number of objects."""
        share = (objects / (self.objects[which].cpu() + objects)).to(self.trust)
        for name, new in rows._asdict().items():
            own = getattr(self, name)
            own[which] = own[which].lerp(new.to(own), share.view(-1, *[1] * (new.ndim - 1)))
        self.objects[which] += objects.to(self.objects)

    def forward(self, located: Located) -> tuple[Tensor, Tensor]:
        """Each cell's own score for each class, and its box for the likeliest of them."""
        scores = _applied(self.scores.permute(1, 2, 0), located)
        shifts = _applied(self.shifts.permute(1, 2, 0, 3).flatten(2), located)
        likeliest = scores.argmax(1, keepdim=True)
        chosen = shifts.gather(1, 4 * likeliest + torch.arange(4, device=shifts.device))
        return scores, shifted(located.boxes, chosen)


def _applied(weights: Tensor, located: Located) -> Tensor:
    """`weights` is (levels, features + 1, outputs)."""
    each = enumerate(located.features)
    return torch.cat([F.linear(x, weights[n, :-1].T, weights[n, -1]) for n, x in each])


def shifted(boxes: Tensor, shifts: Tensor) -> Tensor:
    """A shift moves the middle by a share of each side, and then stretches each side."""
    middles, sides = _middles_and_sides(boxes)
    middles = middles + shifts[:, :2] * sides
    halves = sides * shifts[:, 2:].clamp(-_MOST_STRETCH, _MOST_STRETCH).exp() / 2
    return torch.cat([middles - halves, middles + halves], 1)


def shifts_between(boxes: Tensor, wanted: Tensor) -> Tensor:
    (middles, sides), (new_middles, new_sides) = map(_middles_and_sides, (boxes, wanted))
    return torch.cat([(new_middles - middles) / sides, (new_sides / sides).log()], 1)


def _middles_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes[:, :2], boxes[:, 2:]
    return (low + high) / 2, (high - low).clamp(min=_SMALLEST_SIDE)

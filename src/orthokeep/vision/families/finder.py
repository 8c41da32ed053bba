"""The finder: a linear layer that finds the classes which lessons have added.

A locator has learned to ignore what had no label, and that is what a new class usually is. But its
box at a cell on such an object is about right. So for each added class, the finder says at which
cells to believe the box, and how to adjust it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.vision.families.cells import STRIDES, Grid, Located

EXTRA = 5  # inputs after a cell's features: the locator's box, encoded, and a constant 1
_SMALLEST_SIDE = 2.0  # pixels
_USUAL_SIDE = 4  # cells
_MOST_STRETCH = 4.0  # from that side, as a logarithm


class Rows(NamedTuple):
    """The finder's weights for some classes."""

    scores: Tensor  # (classes, levels, inputs)
    shifts: Tensor  # (classes, levels, inputs, 4)
    trust: Tensor  # (classes,): the share of the locator's objectness in a class's confidence


class Finder(nn.Module):
    """Its rows are for the model's last classes. Until one is solved, it repeats the locator."""

    scores: Tensor
    shifts: Tensor
    trust: Tensor
    objects: Tensor  # (classes,): from how many a row was solved

    def __init__(self, features: int) -> None:
        super().__init__()
        row = (0, len(STRIDES), features + EXTRA)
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

    def clear(self, row: int) -> None:
        for buffer in self.buffers():
            buffer[row] = 0

    def join(self, others: Sequence["Finder"], rows: Sequence[Sequence[int]]) -> None:
        """Blend in what each of these copies has learned since. `rows` are where its own lie."""
        start = {name: buffer.clone() for name, buffer in self.named_buffers()}
        for other, own in zip(others, rows, strict=True):
            which = torch.tensor(own, dtype=torch.long)
            gained = other.objects - start["objects"][which]
            learned, stretch = gained > 0, other.objects / gained
            since = (
                start[name][which].lerp(new, stretch.view(-1, *[1] * (new.ndim - 1)))[learned]
                for name, new in ((name, getattr(other, name)) for name in Rows._fields)
            )
            self.blend(which[learned.cpu()], Rows(*since), gained[learned].cpu())

    def forward(self, located: Located) -> tuple[Tensor, Tensor]:
        """Each cell's own score for each class, and its box for the likeliest of them."""
        weights = torch.cat([self.scores[..., None], self.shifts], 3).permute(1, 2, 0, 3).flatten(2)
        inputs = inputs_of(located)
        outputs = torch.cat([x @ weights[level] for level, x in enumerate(inputs)])
        scores = outputs[:, ::5]
        columns = 5 * scores.argmax(1, keepdim=True) + torch.arange(1, 5, device=scores.device)
        codes = encoded(located.boxes, located.grid) + outputs.gather(1, columns)
        return scores, decoded(codes, located.grid)


def inputs_of(located: Located) -> list[Tensor]:
    """For each level. With the locator's box among them, a shift can also replace that box."""
    extra = F.pad(encoded(located.boxes, located.grid), (0, 1), value=1)
    each = extra.split([level.shape[0] for level in located.features])
    return [torch.cat(pair, 1) for pair in zip(located.features, each, strict=True)]


def encoded(boxes: Tensor, grid: Grid) -> Tensor:
    """A box for each cell, as the offset of its middle and the logarithms of its sides."""
    low, high, unit = boxes[:, :2], boxes[:, 2:], _USUAL_SIDE * grid.strides[:, None]
    sides = (high - low).clamp(min=_SMALLEST_SIDE)
    return torch.cat([((low + high) / 2 - grid.centres) / unit, (sides / unit).log()], 1)


def decoded(codes: Tensor, grid: Grid) -> Tensor:
    unit = _USUAL_SIDE * grid.strides[:, None]
    middles = grid.centres + unit * codes[:, :2]
    halves = unit * codes[:, 2:].clamp(-_MOST_STRETCH, _MOST_STRETCH).exp() / 2
    return torch.cat([middles - halves, middles + halves], 1)

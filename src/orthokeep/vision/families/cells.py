"""What a detector says at each cell of its feature maps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_area

STRIDES = (8, 16, 32)  # pixels to a cell, on each level of the feature maps


def cell_centres(count: int, stride: int, device: torch.device) -> Tensor:
    return (torch.arange(count, dtype=torch.float32, device=device) + 0.5) * stride


class Grid(NamedTuple):
    """The cells of all levels in a row."""

    centres: Tensor  # (cells, 2): x, y
    strides: Tensor  # (cells,)

    @classmethod
    def of(cls, maps: Sequence[Tensor], strides: Sequence[int] = STRIDES) -> "Grid":
        centres, sizes = [], []
        for level, stride in zip(maps, strides, strict=True):
            ys, xs = (cell_centres(count, stride, level.device) for count in level.shape[-2:])
            own = torch.stack(torch.meshgrid(ys, xs, indexing="ij")[::-1], 2).flatten(0, 1)
            centres.append(own)
            sizes.append(torch.full_like(own[:, 0], stride))
        return cls(torch.cat(centres), torch.cat(sizes))


class Located(NamedTuple):
    """For one image."""

    features: list[Tensor]  # for each level, (its cells, features)
    boxes: Tensor  # (cells, 4): of the object that each cell lies on
    logits: Tensor  # (cells,): of the objectness
    grid: Grid


def on_their_levels(strides: Tensor, boxes: Tensor, sizes: tuple[float, float]) -> Tensor:
    """(cells, boxes): whether a box is within `sizes` cells across, on the cell's level.

    The finest level also takes the smaller boxes, and the coarsest the larger ones.
    """
    strides = strides[:, None]
    across = box_area(boxes).sqrt() / strides
    large_enough = (across >= sizes[0]) | (strides == STRIDES[0])
    return large_enough & ((across < sizes[1]) | (strides == STRIDES[-1]))


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """The intersection over union of boxes, which broadcast against each other."""
    (a0, b0, a1, b1), (x0, y0, x1, y1) = first.unbind(-1), second.unbind(-1)
    width, height = a1.minimum(x1) - a0.maximum(x0), b1.minimum(y1) - b0.maximum(y0)
    shared = width.clamp(min=0) * height.clamp(min=0)
    return shared / ((a1 - a0) * (b1 - b0) + (x1 - x0) * (y1 - y0) - shared + 1e-6)

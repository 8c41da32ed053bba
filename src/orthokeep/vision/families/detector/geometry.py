"""Cells and boxes in torch, in forms that export."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orthokeep.vision.families.cells import STRIDES, Grid
from orthokeep.vision.families.pooling import cell_centres


def grid_of(maps: Sequence[Tensor], strides: Sequence[int] = STRIDES) -> Grid:
    centres, sizes = [], []
    for level, stride in zip(maps, strides, strict=True):
        ys, xs = (cell_centres(count, stride, level.device) for count in level.shape[-2:])
        own = torch.stack(torch.meshgrid(ys, xs, indexing="ij")[::-1], 2).flatten(0, 1)
        centres.append(own)
        sizes.append(torch.full_like(own[:, 0], stride))
    return Grid(torch.cat(centres), torch.cat(sizes))


def overlap(first: Tensor, second: Tensor) -> Tensor:
    """The intersection over union of boxes, which broadcast against each other."""
    (a0, b0, a1, b1), (x0, y0, x1, y1) = first.unbind(-1), second.unbind(-1)
    width, height = a1.minimum(x1) - a0.maximum(x0), b1.minimum(y1) - b0.maximum(y0)
    shared = width.clamp(min=0) * height.clamp(min=0)
    return shared / ((a1 - a0) * (b1 - b0) + (x1 - x0) * (y1 - y0) - shared + 1e-6)

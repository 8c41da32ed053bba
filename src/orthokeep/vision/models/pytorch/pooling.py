"""Features averaged inside a box, which are the class head's input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_JITTER = 0.1  # of a box's side


def pooled(maps: Sequence[Tensor], strides: Sequence[int], boxes: Sequence[Tensor]) -> Tensor:
    """One row for each box of every image."""
    levels = [
        torch.cat([_pool(one, stride, own) for one, own in zip(level, boxes, strict=True)])
        for level, stride in zip(maps, strides, strict=True)
    ]
    return torch.cat(levels, 1)


def pooled_over(maps: Sequence[Tensor], size: Sequence[int], boxes: Tensor) -> Tensor:
    """For the maps of one image that has this width and height, however they are scaled."""
    shares = boxes / boxes.new_tensor([*size, *size])
    cells = (shares * boxes.new_tensor([*level.shape[:1:-1]] * 2) for level in maps)
    return torch.cat([_pool(one[0], 1, own) for one, own in zip(maps, cells, strict=True)], 1)


def cell_centres(count: int, stride: int, device: torch.device) -> Tensor:
    return (torch.arange(count, dtype=torch.float32, device=device) + 0.5) * stride


def jittered(boxes: Tensor) -> Tensor:
    """The class head will be given predicted boxes, which are a little off."""
    sides = boxes[:, [2, 3, 2, 3]] - boxes[:, [0, 1, 0, 1]]
    return boxes + _JITTER * sides * (2 * torch.rand_like(boxes) - 1)


def bells(level: Tensor, stride: int, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's weights for the columns and for the rows of a (channels, height, width) map."""
    middles = (boxes[:, :2] + boxes[:, 2:]) / 2
    spreads = ((boxes[:, 2:] - boxes[:, :2]) / 4).clamp(min=stride / 3)

    def weights(axis: int, count: int) -> Tensor:
        offsets = cell_centres(count, stride, boxes.device) - middles[:, axis, None]
        bell = (-0.5 * (offsets / spreads[:, axis, None]) ** 2).softmax(1)
        return bell * (bell > 1e-8)  # its tails are subnormal, and slow on some CPUs

    return weights(0, level.shape[2]), weights(1, level.shape[1])


def _pool(level: Tensor, stride: int, boxes: Tensor) -> Tensor:
    """Average such a map over each box, most heavily at its middle."""
    across, down = bells(level, stride, boxes)
    window = down[:, :, None] * across[:, None]
    return F.layer_norm(window.flatten(1) @ level.flatten(1).T, [int(level.shape[0])])

"""Running the frozen box branch under the new branch's steering."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def steered(layer: Any, before: Tensor, steering: Tensor) -> Tensor:
    """The output of the box branch's first layer, given that of its convolution alone."""
    deviations = (layer.bn.running_var + layer.bn.eps).sqrt()
    output: Tensor = layer.act(layer.bn(before + steering * deviations[:, None, None]))
    return output


def whole_map(layers: Any, maps: Tensor, steering: Tensor) -> Tensor:
    """The raw box outputs of every cell: (batch, channels, height, width)."""
    raw: Tensor = layers[1:](steered(layers[0], layers[0].conv(maps), steering))
    return raw


def patches(layers: Any, before: Tensor, steering: Tensor, on_map: Tensor) -> Tensor:
    """The same for the middle 3×3 cells of 5×5 patches, which is all that learning needs."""
    first, second, last = layers
    hidden = steered(first, before, steering) * on_map
    raw: Tensor = last(second.act(second.bn(F.conv2d(hidden, second.conv.weight))))
    return raw


def centres(rows: Tensor, columns: Tensor) -> Tensor:
    """x and y of these cells, in cells, along a new last dimension."""
    return torch.stack(torch.broadcast_tensors(columns, rows), -1) + 0.5


def grid(maps: Tensor) -> Tensor:
    """The centres of all cells: (height, width, 2)."""
    rows, columns = (torch.arange(side, device=maps.device) for side in maps.shape[2:])
    return centres(rows[:, None], columns)


def decoded(raw: Tensor, centres: Tensor, stride: float) -> Tensor:
    """Boxes in the input's pixels: (batch, height, width, 4).

    For each side, the outputs are logits over its distance in cells, or on YOLO26 that distance.
    """
    sides = raw.movedim(1, -1).unflatten(-1, (4, -1))
    if (bins := sides.shape[-1]) > 1:
        sides = sides.softmax(-1) * torch.arange(bins).to(sides)
    distances = sides.sum(-1)
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], -1) * stride

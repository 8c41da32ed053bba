"""What a YOLO's head says in each cell of its feature pyramid."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

DISABLED_LOGIT = -20.0  # the logit of a class on a level that does not serve it
_MOST_LOGIT = 60.0  # whose exponential is safe to sum


class Cells(NamedTuple):
    """Of all levels, one after the other."""

    sides: Tensor  # (images, cells, 4, bins): logits over a side's distance, or on YOLO26 that
    logits: Tensor  # (images, cells, classes)
    centres: Tensor  # (cells, 2), in the input's pixels
    strides: Tensor  # (cells, 1)

    @classmethod
    def of(cls, head: Any, maps: Sequence[Tensor], strides: Sequence[int]) -> "Cells":
        sides, logits = (
            in_a_row([layers(own) for layers, own in zip(branch, maps, strict=True)])
            for branch in (head.boxes, head.classes)
        )
        places = torch.cat([_places(own, each) for own, each in zip(maps, strides, strict=True)])
        sides = sides.reshape(*sides.shape[:2], 4, int(sides.shape[2]) // 4)
        return cls(sides, logits.float(), places[:, :2], places[:, 2:])

    def boxes(self, images: Tensor | int, cells: Tensor) -> Tensor:
        """Of these cells, in the input's pixels."""
        sides = self.sides[images, cells].float()
        if (bins := sides.shape[-1]) > 1:
            sides = sides.softmax(-1) * torch.arange(bins, device=sides.device)
        distances, centres = sides.sum(-1) * self.strides[cells], self.centres[cells]
        return torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1)

    def all_boxes(self) -> Tensor:
        """(images, 4, cells). A softmax along so short an axis is slow in ONNX Runtime."""
        sides, centres = self.sides.permute(0, 2, 3, 1), self.centres.T
        if (bins := int(sides.shape[2])) > 1:
            powers = sides.clamp(-_MOST_LOGIT, _MOST_LOGIT).exp()
            sums = torch.stack([torch.arange(bins), torch.ones(bins)]).to(powers) @ powers
            sides = sums[:, :, :1] / sums[:, :, 1:]
        distances = sides[:, :, 0] * self.strides.T
        return torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1)


def in_a_row(maps: Sequence[Tensor]) -> Tensor:
    """From each level's (images, channels, height, width) to (images, cells, channels)."""
    return torch.cat([own.flatten(2).transpose(1, 2) for own in maps], 1)


def _places(maps: Tensor, stride: int) -> Tensor:
    """The x, y and stride of each cell."""
    rows, columns = (torch.arange(side, device=maps.device) + 0.5 for side in maps.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], -1).view(-1, 3) * stride

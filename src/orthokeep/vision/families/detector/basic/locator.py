"""The part of the detector that finds objects, of any class."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.vision.families.cells import STRIDES
from orthokeep.vision.families.detector.geometry import grid_of

_WIDTH = 64


class Cells(NamedTuple):
    """What the locator says at each cell of the feature maps, all levels in a row."""

    outputs: Tensor  # (images, cells, 5): objectness logit, log distance to the box's four sides
    centres: Tensor  # (cells, 2): x, y
    strides: Tensor  # (cells,)

    @property
    def objectness(self) -> Tensor:
        return self.outputs[..., 0]

    def boxes(self) -> Tensor:
        reach = 2 * self.strides[:, None] * self.outputs[..., 1:].clamp(max=5).exp()
        return torch.cat([self.centres - reach[..., :2], self.centres + reach[..., 2:]], -1)


class Locator(nn.Module):
    """A feature pyramid under one anchor-free tower, which every level shares."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(count, _WIDTH, 1) for count in channels)
        self.tower = nn.Sequential(
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
            nn.ReLU(),
        )
        self.output = nn.Conv2d(_WIDTH, 5, 1)
        self.output.bias = nn.Parameter(torch.tensor([-4.0, 0, 0, 0, 0]))  # objects are rare

    def forward(self, features: Sequence[Tensor]) -> Cells:
        outputs, coarser = [], None
        for level in reversed(range(len(STRIDES))):
            x = self.laterals[level](features[level])
            if coarser is not None:
                x = x + F.interpolate(coarser, scale_factor=2)
            coarser = x
            x = F.layer_norm(x.movedim(1, 3), [_WIDTH]).movedim(3, 1)
            outputs.append(self.output(self.tower(x)).flatten(2).transpose(1, 2).float())
        return Cells(torch.cat(outputs, 1), *grid_of(features[::-1], STRIDES[::-1]))

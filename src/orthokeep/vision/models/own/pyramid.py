"""The layers between the backbone and the boxes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.vision.models.cells import STRIDES, Grid

WIDTH = 64
BINS = 16  # a side's distance from its cell is a distribution over 0 to 15 strides
RARE = -4.5  # the logit with which every cell starts


def _block(stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(WIDTH, WIDTH, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(WIDTH), nn.ReLU(inplace=True))


def level_outputs(biases: Tensor) -> nn.ModuleList:
    """A 1×1 convolution for each level, with one output for each of these first biases."""
    layers = [nn.Conv2d(WIDTH, len(biases), 1) for _ in STRIDES]
    for layer in layers:
        layer.bias = nn.Parameter(biases.clone())
    return nn.ModuleList(layers)


def at_cells(layers: nn.ModuleList, maps: Sequence[Tensor]) -> Tensor:
    """(images, cells, outputs)"""
    each = zip(layers, maps, strict=True)
    return torch.cat([layer(x).flatten(2).transpose(1, 2) for layer, x in each], 1).float()


class Pyramid(nn.Module):
    """Mixes the levels downward and upward. Each then has a tower for boxes and one for scores."""

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(count, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH))
            for count in channels
        )
        self.downward = nn.ModuleList(_block() for _ in STRIDES)
        self.upward = nn.ModuleList(_block(2) for _ in STRIDES[1:])
        self.box_towers = nn.ModuleList(nn.Sequential(_block(), _block()) for _ in STRIDES)
        self.score_towers = nn.ModuleList(_block() for _ in STRIDES)
        self.sides = level_outputs((-0.4 * torch.arange(BINS)).repeat(4))  # boxes start small
        self.objectness = level_outputs(torch.tensor([RARE]))

    def forward(self, maps: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """For each level: the mixed features, the box tower's, and the score tower's."""
        mixed: list[Tensor] = []
        for level in reversed(range(len(STRIDES))):
            x = self.laterals[level](maps[level])
            x = x + F.interpolate(mixed[0], scale_factor=2) if mixed else x
            mixed.insert(0, self.downward[level](x))
        for level, block in enumerate(self.upward):
            mixed[level + 1] = mixed[level + 1] + block(mixed[level])
        for_boxes = [tower(x) for tower, x in zip(self.box_towers, mixed, strict=True)]
        for_scores = [tower(x) for tower, x in zip(self.score_towers, mixed, strict=True)]
        return mixed, for_boxes, for_scores

    def side_logits(self, for_boxes: Sequence[Tensor]) -> Tensor:
        """(images, cells, 4, BINS)"""
        return at_cells(self.sides, for_boxes).unflatten(2, (4, BINS))


def boxes_from(side_logits: Tensor, grid: Grid) -> Tensor:
    bins = torch.arange(BINS, device=side_logits.device)
    reach = (side_logits.softmax(-1) * bins).sum(-1) * grid.strides[:, None]
    return torch.cat([grid.centres - reach[..., :2], grid.centres + reach[..., 2:]], -1)

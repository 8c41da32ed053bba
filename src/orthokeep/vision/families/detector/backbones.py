"""Feature extractors. Each maps RGB images in [0, 1] to feature maps at `STRIDES`."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from orthokeep.errors import InputError

STRIDES = (8, 16, 32)

# The paper's network, by the width of its first layer. It starts from random weights.
_VGG_WIDTHS = {"vgg11": 64, "vgg11-quarter": 16}


class Backbone(nn.Module):
    channels: list[int]
    frozen: bool  # pretrained weights never change; otherwise every layer learns
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def normalise(self, images: Tensor) -> Tensor:
        images = torch.addcmul(-self.mean / self.std, images, 1 / self.std)
        return images.contiguous(memory_format=torch.channels_last)


class Vgg11(Backbone):
    """VGG11's eight convolutions and five poolings."""

    frozen = False

    def __init__(self, name: str) -> None:
        super().__init__(name, mean=(0.45,) * 3, std=(0.25,) * 3)
        self.stages = nn.ModuleList()
        inputs, width = 3, _VGG_WIDTHS[name]
        for factors in ((1,), (2,), (4, 4), (8, 8), (8, 8)):
            stage = nn.Sequential()
            for factor in factors:
                convolution = nn.Conv2d(inputs, inputs := width * factor, 3, padding=1)
                nn.init.kaiming_normal_(convolution.weight)
                stage.extend([convolution, nn.ReLU()])
            self.stages.append(stage)
        self.channels = [inputs] * len(STRIDES)

    def forward(self, images: Tensor) -> list[Tensor]:
        x, maps = self.normalise(images), []
        for stage in self.stages:
            maps.append(stage(x))
            x = nn.functional.max_pool2d(maps[-1], 2)
        return [*maps[-2:], x]


class Tiny(Backbone):
    """Eight narrow convolutions, which two cores can train in minutes."""

    frozen = False

    def __init__(self, name: str) -> None:
        super().__init__(name, mean=(0.45,) * 3, std=(0.25,) * 3)
        self.stages = nn.ModuleList()
        inputs = 3
        for widths in ((16,), (32, 32), (64, 64), (96, 96), (96,)):
            stage = nn.Sequential()
            for index, width in enumerate(widths):
                convolution = nn.Conv2d(inputs, width, 3, 1 if index else 2, 1, bias=False)
                stage.extend([convolution, nn.BatchNorm2d(width, affine=False), nn.ReLU(True)])
                inputs = width
            self.stages.append(stage)
        self.channels = [64, 96, 96]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.normalise(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-len(STRIDES) :]


class Pretrained(Backbone):
    """A timm model."""

    frozen = True

    def __init__(self, name: str, *, download: bool) -> None:
        if not timm.is_model(name):
            raise InputError(f"backbone {name!r} is not a timm model, tiny, vgg11 or vgg11-quarter")
        try:
            net: Any = timm.create_model(name, pretrained=download, features_only=True)
        except Exception as error:  # timm and the hub's client share no base class
            raise InputError(f"backbone {name!r} cannot be loaded: {error}") from error
        info = net.feature_info
        levels = {stride: level for level, stride in enumerate(info.reduction())}
        if not levels.keys() >= set(STRIDES) or getattr(net, "output_fmt", "NCHW") != "NCHW":
            raise InputError(
                f"backbone {name!r} does not give convolutional feature maps at strides "
                "8, 16 and 32, as ResNet, MobileNet and ConvNeXt do"
            )
        super().__init__(name, net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
        self.net = net.requires_grad_(False).eval()
        self.levels = [levels[stride] for stride in STRIDES]
        self.channels = [info.channels()[level] for level in self.levels]

    def train(self, mode: bool = True) -> "Pretrained":
        return super().train(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.net(self.normalise(images))
        return [maps[level] for level in self.levels]


def make_backbone(name: str, *, download: bool) -> Backbone:
    if name == "tiny":
        return Tiny(name)
    return Vgg11(name) if name in _VGG_WIDTHS else Pretrained(name, download=download)

"""Feature extractors. Each maps RGB images in [0, 1] to feature maps at `STRIDES`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import timm
import torch
from torch import Tensor, nn

from orthokeep.errors import InputError
from orthokeep.vision.models.cells import STRIDES

# The paper's network, by the width of its first layer. It starts from random weights.
_VGG_WIDTHS = {"vgg11": 64, "vgg11-quarter": 16}
# The channels of each convolution, stage by stage. These start from random weights too.
_PLAIN_WIDTHS = {
    "tiny": ((16,), (32, 32), (64, 64), (96, 96), (96,)),
    "small": ((16,), (32, 32), (64, 64, 64), (96, 96, 96), (128, 128)),
}
_TRIAL_SIZE = 160, 224
LEARN_THROUGHOUT = ("tiny", *_VGG_WIDTHS)  # the backbones that `train` puts into a basic detector


class Backbone(nn.Module):
    channels: list[int]
    pretrained = False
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

    def first_layers(self) -> list[nn.Module]:
        """Those that tuning leaves alone. They see only edges and colours, and cost the most."""
        return []


class Vgg11(Backbone):
    """VGG11's eight convolutions and five poolings."""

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


class Plain(Backbone):
    """About ten narrow convolutions, which two cores can train in minutes."""

    def __init__(self, name: str) -> None:
        super().__init__(name, mean=(0.45,) * 3, std=(0.25,) * 3)
        self.stages = nn.ModuleList()
        inputs = 3
        for widths in _PLAIN_WIDTHS[name]:
            stage = nn.Sequential()
            for index, width in enumerate(widths):
                convolution = nn.Conv2d(inputs, width, 3, 1 if index else 2, 1, bias=False)
                stage.extend([convolution, nn.BatchNorm2d(width, affine=False), nn.ReLU(True)])
                inputs = width
            self.stages.append(stage)
        self.channels = [widths[-1] for widths in _PLAIN_WIDTHS[name][-len(STRIDES) :]]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.normalise(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[-len(STRIDES) :]


class Pretrained(Backbone):
    """A timm model."""

    pretrained = True

    def __init__(self, name: str, *, download: bool) -> None:
        if not timm.is_model(name):
            own = ", ".join([*_PLAIN_WIDTHS, *_VGG_WIDTHS])
            raise InputError(f"backbone {name!r} is not a timm model, nor one of {own}")
        try:
            with _without_timms_notes():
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
        if download:  # So it is about to be trained.
            self._try_out()

    @torch.no_grad()
    def _try_out(self) -> None:
        """Some take only one size, and the maps of others lose their borders."""
        with on_trial(self.name):
            maps = self(torch.zeros(1, 3, *_TRIAL_SIZE))
        for level, channels, stride in zip(maps, self.channels, STRIDES, strict=True):
            if level.shape[1:] != (channels, *(side // stride for side in _TRIAL_SIZE)):
                raise InputError(
                    f"backbone {self.name!r} does not give a cell for every {stride} pixels, as "
                    "ResNet, MobileNet and ConvNeXt do"
                )

    def first_layers(self) -> list[nn.Module]:
        """Up to the last map that is finer than those it gives."""
        layers = [(name, part) for name, part in self.net.named_modules() if _is_layer(part)]
        finer = {one["module"] for one in self.net.feature_info if one["reduction"] < STRIDES[0]}
        ends = [
            index
            for index, (name, _) in enumerate(layers)
            if any(f"{name}.".startswith((f"{end}.", f"{end.replace('.', '_')}.")) for end in finer)
        ]
        return [part for _, part in layers[: max(ends, default=-1) + 1]]

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.net(self.normalise(images))
        return [maps[level] for level in self.levels]


@contextmanager
def on_trial(name: str) -> Iterator[None]:
    """Around a first pass, so that a backbone which cannot serve is refused before any training."""
    try:
        yield
    except (RuntimeError, AssertionError, LookupError, TypeError) as error:
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise InputError(f"backbone {name!r} fails on a trial image: {cause}") from error


def _is_layer(part: nn.Module) -> bool:
    """And not a block that only holds layers."""
    return not [*part.children()] or bool([*part.parameters(recurse=False)])


@contextmanager
def _without_timms_notes() -> Iterator[None]:
    """It would list the weights of the classification head, which is left out on purpose."""
    logger = logging.getLogger("timm")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def make_backbone(name: str, *, download: bool) -> Backbone:
    if name in _PLAIN_WIDTHS:
        return Plain(name)
    return Vgg11(name) if name in _VGG_WIDTHS else Pretrained(name, download=download)

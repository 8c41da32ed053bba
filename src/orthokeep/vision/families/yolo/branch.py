"""The small network that learns new classes beside a YOLO, whose own weights stay as they are.

On each level of the feature pyramid, from coarse to fine, two convolutions turn the frozen features
into a few new ones, which the next level reads too. These give the new classes' scores. They also
steer the box branch, which all classes share, by adding to its first layer.
"""

import math
from copy import deepcopy
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.vision.families.growing import grow
from orthokeep.vision.families.yolo.checkpoint import Network, heads

FLOOR = -16.0  # The saved network cannot give a new class a lower logit.

_FIRST_LOGIT = -7.0
_MOMENTUM = 0.01


class Tap(NamedTuple):
    """The two layers of the network that the branch reads on one level."""

    neck: int
    backbone: int  # Its features are more general, and still show what the neck learned to ignore.
    channels: tuple[int, int]


class Output(NamedTuple):
    """Of one level. The lists have an entry for each of the network's heads."""

    features: Tensor
    logits: list[Tensor]  # (batch, new classes, height, width)
    steering: list[Tensor]  # in standard deviations of the box branch's first layer


class Moments(nn.Module):
    """The running mean and variance of each channel, for the BatchNorm layers that are saved.

    Further training normalises by the statistics of a batch. If the saved ones were made up, its
    first step would scramble the new classes.
    """

    running: Tensor  # the means, and the means of the squares

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("running", torch.stack([torch.zeros(channels), torch.ones(channels)]))

    @torch.no_grad()
    def note(self, maps: Tensor) -> None:
        seen = torch.stack([maps.mean((0, 2, 3)), maps.square().mean((0, 2, 3))])
        if (more := seen.shape[1] - self.running.shape[1]) > 0:
            self.running = torch.cat([self.running, seen[:, -more:]], 1)
        self.running.lerp_(seen, _MOMENTUM)

    def of(self, channels: int) -> tuple[Tensor, Tensor]:
        """The means and variances. A channel that was never seen counts as standard."""
        unseen = Moments(channels - self.running.shape[1]).running.to(self.running)
        mean, square = torch.cat([self.running, unseen], 1)
        return mean, (square - mean**2).clamp(min=0)


class Outlet(nn.Module):
    """What one level's new features give to one head."""

    def __init__(self, features: int, classes: int, box_width: int) -> None:
        super().__init__()
        self.original_classes = classes
        # Like any class layer it has a row for each class, but the original ones go unused.
        self.scores = nn.Conv2d(features, classes, 1)
        self.steering = nn.Conv2d(features, box_width, 3, padding=1, bias=False)
        self.logits, self.floored = Moments(0), Moments(0)
        nn.init.zeros_(self.steering.weight)

    @torch.no_grad()
    def add_classes(self, count: int) -> None:
        """Each starts with the same low score everywhere."""
        known = self.scores.out_channels
        grow(self.scores, known, count)
        assert self.scores.bias is not None
        self.scores.weight[known:], self.scores.bias[known:] = 0, _FIRST_LOGIT


class Level(nn.Module):
    def __init__(
        self, network: Network, index: int, inputs: int, width: int, features: int
    ) -> None:
        super().__init__()
        self.mix = nn.Conv2d(inputs, width, 1)
        self.look = nn.Conv2d(width, features, 3, padding=1)
        self.mixed, self.looked, self.activated = map(Moments, (width, features, features))
        first = heads(network)[0]
        self.act = deepcopy(first.boxes[index][0].act)
        self.act.inplace = False
        # YOLO11's class branch starts with a depthwise layer, which activates the features again.
        self.depthwise = isinstance(first.classes[index][0], nn.Sequential)
        box_width = first.boxes[index][0].conv.out_channels
        self.outlets = nn.ModuleList(
            Outlet(features, network.nc, box_width) for _ in heads(network)
        )

    def each_outlet(self) -> list[Outlet]:
        return cast(list[Outlet], list(self.outlets))

    def forward(self, maps: Tensor, noting: bool = False) -> Output:
        mixed = self.mix(maps)
        looked = self.look(self.act(mixed))
        features = self.act(looked)
        scored = self.act(features) if self.depthwise else features
        outlets = self.each_outlet()
        logits = [outlet.scores(scored)[:, outlet.original_classes :] for outlet in outlets]
        if noting:
            self.mixed.note(mixed)
            self.looked.note(looked)
            self.activated.note(features)
            for outlet, own in zip(outlets, logits, strict=True):
                outlet.logits.note(own)
                outlet.floored.note(own.clamp(min=FLOOR))
        return Output(features, logits, [outlet.steering(features) for outlet in outlets])


class Branch(nn.Module):
    """Its widths follow the network's, and keep the added work under a tenth."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.taps = _taps(network)
        finest = self.taps[0].channels[0]
        features = [*(in_eights(tap.channels[0] / 8) for tap in self.taps), 0]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # A memory made before any lesson must fit it.
            self.levels = nn.ModuleList(
                Level(
                    network,
                    index,
                    inputs=sum(tap.channels) + features[index + 1],
                    width=in_eights(min(tap.channels[0] / 2, finest)),
                    features=features[index],
                )
                for index, tap in enumerate(self.taps)
            )

    def each_level(self) -> list[Level]:
        return cast(list[Level], list(self.levels))

    def forward(self, maps: list[Tensor], noting: bool = False) -> list[Output]:
        outputs: list[Output] = []
        for level, own in zip(self.each_level()[::-1], maps[::-1], strict=True):
            if outputs:
                own = torch.cat([own, F.interpolate(outputs[0].features, scale_factor=2.0)], 1)
            outputs.insert(0, level(own, noting))
        return outputs


def in_eights(channels: float) -> int:
    """Rounded up as Ultralytics rounds every layer's width."""
    return 8 * math.ceil(channels / 8)


def trunk(network: Network, pixels: Tensor) -> list[Tensor]:
    """The output of every layer before the head."""
    outputs: list[Tensor] = []
    for layer in network.model[:-1]:
        if isinstance(layer.f, int):
            outputs.append(layer(outputs[layer.f] if outputs else pixels))
        else:
            outputs.append(layer([outputs[source] for source in layer.f]))
    return outputs


@torch.no_grad()
def _taps(network: Network) -> list[Tap]:
    side = 2 * int(network.stride.max())
    outputs = trunk(network, next(network.parameters()).new_zeros(1, 3, side, side))
    backbone = outputs[: len(network.yaml["backbone"])]
    deepest = {maps.shape[-1]: index for index, maps in enumerate(backbone)}
    necks = [source % len(outputs) for source in network.model[-1].f]
    pairs = [(neck, deepest[outputs[neck].shape[-1]]) for neck in necks]
    return [Tap(a, b, (outputs[a].shape[1], outputs[b].shape[1])) for a, b in pairs]

"""The part that learns: a copy of a YOLO's middle layers and of its head, beside the original.

It starts from their pretrained weights. Its levels give their own boxes, and scores only for the
classes that a lesson has labelled. Each BatchNorm is folded into its convolution.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, cast

import torch
from torch import Tensor, nn

from orthokeep.vision.models.pytorch.class_rows import update_size
from orthokeep.vision.models.yolo.cells import DISABLED_LOGIT, Cells
from orthokeep.vision.models.yolo.checkpoint import Network, heads
from orthokeep.vision.models.yolo.layout import Layout, Maps, run, sources

_MOMENTUM = 0.15
_EPSILON = 1e-3  # of Ultralytics' BatchNorm layers


class Moments(nn.Module):
    """Stands in for a folded BatchNorm, and notes the statistics that it is saved with.

    Further training normalises by the statistics of a batch. If the saved ones were made up, its
    first step would scramble the new classes.
    """

    mean: Tensor  # of the convolution's output, less its bias
    variance: Tensor

    def __init__(self, mean: Tensor, variance: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("variance", variance)

    def forward(self, maps: Tensor) -> Tensor:
        return maps


class Head(nn.Module):
    def __init__(self, boxes: Sequence[nn.Module], classes: Sequence[nn.Module]) -> None:
        super().__init__()
        self.boxes: Any = nn.ModuleList(boxes)
        self.classes: Any = nn.ModuleList(classes)


class Student(nn.Module):
    active: Tensor  # whether it has had a lesson. Until then, it is neither run nor saved.

    def __init__(self, original: Network, layout: Layout) -> None:
        """With BatchNorm layers, which the caller must `fold`."""
        super().__init__()
        places = layout.taught_levels
        self.levels = [layout.levels[place] for place in places]
        self.strides = [layout.strides[row] for row in self.levels]
        self.layers = nn.ModuleList(deepcopy(original.model[row]) for row in layout.copied)
        self.heads = nn.ModuleList(
            Head(*([deepcopy(branch[place]) for place in places] for branch in head))
            for head in heads(original)
        )
        read = {row for layer in self.layers for row in sources(layer)}
        self.reads = sorted({*read, *self.levels}.difference(layout.copied))
        self.on_frozen = [n for n, row in enumerate(self.levels) if row not in layout.copied]
        self.register_buffer("active", torch.zeros(1, dtype=torch.uint8))
        for layer in self.class_layers():
            layer.weight.data.zero_()
            layer.bias.data.fill_(DISABLED_LOGIT)
        self.to(memory_format=torch.contiguous_format)

    def each_head(self) -> list[Head]:
        return cast(list[Head], list(self.heads))

    def learning(self) -> list[nn.Conv2d]:
        """A box branch on frozen features keeps its first layer, whose memory would be huge."""
        kept = {head.boxes[level][0].conv for head in self.each_head() for level in self.on_frozen}
        return [one for one in self.modules() if isinstance(one, nn.Conv2d) and one not in kept]

    def class_layers(self) -> list[Any]:
        return [layers[-1] for head in self.each_head() for layers in head.classes]

    def taught(self) -> Tensor:
        """For each class, whether the student detects it."""
        first: Tensor = self.class_layers()[0].weight
        return first.flatten(1).any(1)

    def add_classes(self, count: int) -> None:
        """They are disabled."""
        for layer in self.class_layers():
            for held, value in (layer.weight, 0), (layer.bias, DISABLED_LOGIT):
                held.data = torch.cat([held.data, held.new_full((count, *held.shape[1:]), value)])
            update_size(layer)

    def forward(self, frozen: Maps) -> list[Cells]:
        """For each head. As in YOLO26's own training, the second does not shape the features."""
        maps = run(self.layers, frozen)
        levels, (first, *others) = [maps[row] for row in self.levels], self.each_head()
        fixed = [one.detach() for one in levels]
        return [
            Cells.of(first, levels, self.strides),
            *(Cells.of(head, fixed, self.strides) for head in others),
        ]

    @contextmanager
    def noting_moments(self) -> Iterator[None]:
        def note(layer: Any) -> Any:
            @torch.no_grad()
            def hook(conv: Any, _: object, maps: Tensor) -> None:
                variance, mean = torch.var_mean(maps.float(), (0, 2, 3))
                layer.bn.mean.lerp_(mean - conv.bias, _MOMENTUM)
                layer.bn.variance.lerp_(variance, _MOMENTUM)

            return layer.conv.register_forward_hook(hook)

        hooks = [*map(note, _with_a_norm(self, Moments))]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()


@torch.no_grad()
def fold(module: nn.Module) -> None:
    for layer in _with_a_norm(module, nn.BatchNorm2d):
        norm, conv = layer.bn, layer.conv
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        conv.weight *= scale.view(-1, 1, 1, 1)
        conv.bias = nn.Parameter(norm.bias - norm.running_mean * scale, requires_grad=False)
        layer.bn = Moments(norm.running_mean * scale, norm.running_var * scale**2)


@torch.no_grad()
def unfolded(student: Student) -> Student:
    """A copy of Ultralytics' own layers, in which each BatchNorm only adds the bias."""
    student = deepcopy(student).cpu()
    for layer in _with_a_norm(student, Moments):
        seen, layer.bn = layer.bn, nn.BatchNorm2d(layer.conv.out_channels, _EPSILON)
        layer.bn.running_mean, layer.bn.running_var = seen.mean, seen.variance
        layer.bn.weight.copy_((seen.variance + _EPSILON).sqrt())
        layer.bn.bias.copy_(seen.mean + layer.conv.bias)
        layer.conv.bias = None
    return student


def _with_a_norm(module: nn.Module, kind: type[nn.Module]) -> list[Any]:
    """Ultralytics' `Conv` layers."""
    return [
        layer
        for layer in module.modules()
        if isinstance(getattr(layer, "bn", None), kind)
        and isinstance(getattr(layer, "conv", None), nn.Conv2d)
    ]

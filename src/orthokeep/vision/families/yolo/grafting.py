"""Writing a network and its branch as one ordinary Ultralytics model, and parting them again.

The branch's convolutions become `Conv` and `Concat` rows of the yaml, whose features are appended
to the head's inputs. That widens the head. Its old weights are padded with zeros, so the old scores
stay as they were. Each new class gets one of the class branch's added channels as a lane, which
carries its logit unchanged to the last layer: raised so far that the activations let it through.
"""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from orthokeep.vision.families.growing import assign
from orthokeep.vision.families.yolo.branch import FLOOR, Branch, Level, Outlet, in_eights
from orthokeep.vision.families.yolo.checkpoint import Network, build, heads

_MOST_WIDTH_FROM_CLASSES = 100  # The class branch is as wide as its first input, or else this.
_WITHOUT_A_WIDTH = ("Concat", "nn.Upsample")
_CLASS_FILTERS = ("single_cls", "classes")  # Training settings that would hide the new classes.


@torch.no_grad()
def graft(original: Network, branch: Branch, classes: list[str]) -> Network:
    """A new network on the CPU. It carries a note from which `parted` can undo this."""
    branch = deepcopy(branch).cpu()
    if len(classes) == original.nc:
        same = deepcopy(original).to("cpu", memory_format=torch.contiguous_format)
        same.names = dict(enumerate(classes))
        return same
    grown = build(_grown_yaml(original, branch, len(classes)))
    start = len(original.model) - 1
    for layer in grown.model[start:].modules():
        if isinstance(layer, nn.Conv2d):
            layer.weight.zero_()
    _copy_shared(original, grown)
    added = [layer for layer in grown.model[start:-1] if hasattr(layer, "bn")]
    for index, level in enumerate(branch.each_level()):
        look, mix = added.pop(), added.pop()
        for layer, conv, seen in (mix, level.mix, level.mixed), (look, level.look, level.looked):
            _corner(layer.conv.weight, conv.weight).copy_(conv.weight)
            assert conv.bias is not None
            _add_bias(layer, 0, conv.bias, *seen.of(conv.out_channels))
        column = branch.taps[index].channels[0]
        for head, outlet in zip(heads(grown), level.each_outlet(), strict=True):
            _steer(head.boxes[index][0], outlet, column)
            _lay_lanes(head.classes[index], level, outlet, column, _class_width(original))
    grown.names = dict(enumerate(classes))
    grown.args = {key: value for key, value in original.args.items() if key not in _CLASS_FILTERS}
    grown.credits = getattr(original, "credits", {})
    grown.orthokeep = {
        "classes": original.nc,
        "head_rows": len(original.yaml["head"]),
        "class_width": _class_width(original),
        "branch": dict(branch.state_dict()),
    }
    return grown


@torch.no_grad()
def parted(network: Network) -> tuple[Network, Branch]:
    """The original network and its branch, so that a further lesson adds no more layers.

    A network that was never grafted, or was trained since, is all original and gets a new branch.
    """
    note, network.orthokeep = network.orthokeep, None
    if note:
        with suppress(LookupError, TypeError, ValueError, AttributeError, RuntimeError):
            parts = _parted(network, note)
            again = graft(*parts, list(network.names.values())).state_dict()
            # Ultralytics rounds the weights to 16 bits whenever it saves a model.
            if all(
                tensor.allclose(again[name], rtol=4e-3, atol=1e-4)
                for name, tensor in network.state_dict().items()
            ):
                return parts
    return network, Branch(network)


def _parted(network: Network, note: Any) -> tuple[Network, Branch]:
    original = build(_original_yaml(network, note), note["class_width"])
    _copy_shared(network, original)
    original.names = {index: network.names[index] for index in range(original.nc)}
    original.args, original.credits = network.args, getattr(network, "credits", {})
    branch = Branch(original)
    assign(branch, note["branch"])
    return original, branch


def _original_yaml(network: Network, note: Any) -> dict[str, Any]:
    """Cut from the network's own yaml, which has been checked for what it would run."""
    yaml = deepcopy(network.yaml)
    *rows, detect = yaml["head"]
    first = len(yaml["backbone"])
    detect[0] = [rows[source - first][0][0] for source in detect[0]]
    return dict(yaml, nc=note["classes"], head=[*rows[: note["head_rows"] - 1], detect])


def _grown_yaml(original: Network, branch: Branch, classes: int) -> dict[str, Any]:
    yaml = deepcopy(original.yaml)
    *rows, detect = yaml["head"]
    scales = yaml.get("scales")
    scale = scales and scales[yaml.get("scale") or next(iter(scales))]
    multiple = scale[1] if scale else yaml.get("width_multiple", 1)
    features = [level.look.out_channels for level in branch.each_level()]
    needed = _class_width(original) + classes - original.nc
    if min(classes, _MOST_WIDTH_FROM_CLASSES) < needed:  # Blank channels make room for the lanes.
        features[0] = max(features[0], in_eights(needed - branch.taps[0].channels[0]))
    widest = max(*features, *(level.mix.out_channels for level in branch.each_level())) / multiple
    if scale and widest > scale[2]:  # Ultralytics would cut the new rows to that limit.
        for _, _, layer, arguments in yaml["backbone"] + rows:
            if layer not in _WITHOUT_A_WIDTH:
                arguments[0] = min(arguments[0], scale[2])
        scale[2] = int(widest)
    detect[0] = []
    for tap, level, count in reversed(
        [*zip(branch.taps, branch.each_level(), features, strict=True)]
    ):
        sources = [tap.neck, tap.backbone]
        if detect[0]:
            rows.append([detect[0][0] - 1, 1, "nn.Upsample", [None, 2, "nearest"]])
            sources.append(-1)
        rows += [
            [sources, 1, "Concat", [1]],
            [-1, 1, "Conv", [int(level.mix.out_channels / multiple), 1]],
            [-1, 1, "Conv", [int(count / multiple), 3]],
            [[tap.neck, -1], 1, "Concat", [1]],
        ]
        detect[0].insert(0, len(yaml["backbone"]) + len(rows) - 1)
    return dict(yaml, nc=classes, head=[*rows, detect])


def _class_width(network: Network) -> int:
    return int(heads(network)[0].classes[0][-1].in_channels)


def _copy_shared(source: Network, target: Network) -> None:
    """Copy what a network and its grown form have in common, in either direction."""
    layers = [*zip(source.model[:-1], target.model[:-1], strict=False)]
    for given, taking in [*layers, (source.model[-1], target.model[-1])]:
        weights = taking.state_dict()
        for name, tensor in given.state_dict().items():
            _corner(weights[name], tensor).copy_(_corner(tensor, weights[name]))
        for before, after in zip(given.modules(), taking.modules(), strict=True):
            if isinstance(before, nn.BatchNorm2d):
                after.eps = before.eps


def _corner(larger: Tensor, like: Tensor) -> Tensor:
    return larger[tuple(slice(size) for size in like.shape)]


def _add_bias(layer: Any, row: int, bias: Tensor, mean: Tensor, variance: Tensor) -> None:
    """Make a `Conv`'s BatchNorm only add `bias`, given the moments of what should come out."""
    norm, rows = layer.bn, slice(row, row + len(mean))
    norm.running_mean[rows], norm.running_var[rows] = mean - bias, variance
    norm.weight[rows], norm.bias[rows] = (variance + norm.eps).sqrt(), mean


def _pass_on(layer: Any, row: int, mean: Tensor, variance: Tensor) -> None:
    """Make a `Conv` hand some channels on as they are, but for its activation."""
    rows = torch.arange(row, row + len(mean))
    middle = layer.conv.kernel_size[0] // 2
    layer.conv.weight[rows, rows if layer.conv.groups == 1 else 0, middle, middle] = 1
    _add_bias(layer, row, torch.zeros_like(mean), mean, variance)


def _steer(layer: Any, outlet: Outlet, column: int) -> None:
    steering = outlet.steering.weight
    deviations = (layer.bn.running_var[: len(steering)] + layer.bn.eps).sqrt()
    _corner(layer.conv.weight[:, column:], steering).copy_(steering * deviations.view(-1, 1, 1, 1))


def _lay_lanes(layers: Any, level: Level, outlet: Outlet, column: int, lane: int) -> None:
    stages = [layer for layer in layers.modules() if hasattr(layer, "bn")]
    if level.depthwise:
        _pass_on(stages.pop(0), column, *level.activated.of(level.look.out_channels))
    first, *others = stages
    known = outlet.original_classes
    assert outlet.scores.bias is not None
    weight, bias = outlet.scores.weight[known:, :, 0, 0], outlet.scores.bias[known:]
    middle = first.conv.kernel_size[0] // 2
    _corner(first.conv.weight[lane:, column:, middle, middle], weight).copy_(weight)
    mean, variance = outlet.logits.of(len(bias))
    _add_bias(first, lane, bias - FLOOR, mean - FLOOR, variance)
    mean, variance = outlet.floored.of(len(bias))
    for stage in others:
        _pass_on(stage, lane, mean - FLOOR, variance)
    layers[-1].weight[known:, lane : lane + len(bias), 0, 0] = torch.eye(len(bias))
    layers[-1].bias[known:] = FLOOR

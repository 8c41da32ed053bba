"""Taking back a change that release 0.1 made to a YOLO.

That release taught a small branch beside the network. Its file is an ordinary Ultralytics model,
which opens as all original. But its history names the branch's weights, so a step back has to put
those where that release saved them.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from orthokeep.vision.models.yolo.checkpoint import Network, heads
from orthokeep.vision.models.yolo.grafting import class_width, corner, cut
from orthokeep.vision.models.yolo.layout import sources
from orthokeep.vision.models.yolo.network import stages_of

BRANCH = "branch."  # starts the names of its weights, in a history and in a memory

_FLOOR = -16.0  # by which it raised a new class's logit, to get it through the activations


@torch.no_grad()
def taken_back(network: Network, weights: Mapping[str, Tensor]) -> Network:
    """The network as it was when it had these weights. It may be changed."""
    for name, tensor in weights.items():
        if not name.startswith(BRANCH):  # "original.model.23.", and a class layer of the head
            corner(network.model[-1].get_parameter(name.split(".", 3)[3]), tensor).copy_(tensor)
    if not (note := network.orthokeep):
        return network
    branch = note["branch"] | {name.removeprefix(BRANCH): one for name, one in weights.items()}
    classes, levels = len(branch["levels.0.outlets.0.scores.bias"]), sources(network.model[-1])
    if classes == note["classes"]:
        levels = [sources(network.model[row])[0] for row in levels]
        return cut(network, note["head_rows"], levels, classes, note["class_width"])
    earlier = cut(network, len(network.yaml["head"]), levels, classes, class_width(network))
    for level, row in enumerate(levels):
        own = {name.removeprefix(f"levels.{level}."): one for name, one in branch.items()}
        _set_level(earlier, level, row, own, note)
    earlier.orthokeep = note | {"branch": {name: branch[name] for name in note["branch"]}}
    return earlier


def _set_level(network: Network, level: int, row: int, own: dict[str, Tensor], note: Any) -> None:
    """Before the `row` that the head reads come the branch's two convolutions."""
    mix, look = network.model[row - 2], network.model[row - 1]
    for layer, name in (mix, "mix"), (look, "look"):
        _set(layer.conv.weight, own[f"{name}.weight"])
        _set_bias(layer.bn, 0, own[f"{name}.bias"])
    column, known, lane = -look.conv.out_channels, note["classes"], note["class_width"]
    for number, head in enumerate(heads(network)):
        steering, weight, bias = (
            own[f"outlets.{number}.{name}"]
            for name in ("steering.weight", "scores.weight", "scores.bias")
        )
        boxes = head.boxes[level][0]
        deviations = (boxes.bn.running_var[: len(steering)] + boxes.bn.eps).sqrt()
        _set(boxes.conv.weight[:, column:], steering * deviations.view(-1, 1, 1, 1))
        first = next(one for one in stages_of(head.classes[level]) if one.conv.groups == 1)
        middle = first.conv.kernel_size[0] // 2
        _set(first.conv.weight[lane:, column:, middle, middle], weight[known:, :, 0, 0])
        _set_bias(first.bn, lane, bias[known:] - _FLOOR)


def _set(held: Tensor, tensor: Tensor) -> None:
    corner(held.zero_(), tensor).copy_(tensor)


def _set_bias(norm: Any, row: int, bias: Tensor) -> None:
    """Of a BatchNorm that scales by one."""
    rows = slice(row, row + len(bias))
    norm.running_mean[rows] = norm.bias[rows] - bias

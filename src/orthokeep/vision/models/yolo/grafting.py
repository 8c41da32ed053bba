"""Writing a network, its student and its vetoes as one ordinary Ultralytics model, and back.

The student's layers become further rows of the yaml, and further levels of the head. The vetoes are
one `Conv` row, whose output is appended to each original level's input. That widens the head, and
its weights are padded with zeros, so the old scores stay as they were. Each veto gets one of the
class branch's added channels as a lane, which carries it to the last layer.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from orthokeep.vision.models.yolo.cells import DISABLED_LOGIT
from orthokeep.vision.models.yolo.checkpoint import Network, build, heads
from orthokeep.vision.models.yolo.layout import sources
from orthokeep.vision.models.yolo.network import WINDOW, Extended, stages_of
from orthokeep.vision.models.yolo.student import Student, fold, unfolded

_MOST_WIDTH_FROM_CLASSES = 100  # The class branch is as wide as its first input, or else this.
_CLASS_FILTERS = ("single_cls", "classes")  # Training settings that would hide the new classes.


@torch.no_grad()
def graft(model: Extended, classes: list[str]) -> Network:
    """A new network on the CPU. It carries a note from which `parted` can undo this."""
    original = model.original
    if model.student.active or len(model.vetoes) or len(classes) > original.nc:
        network = _grown(model, len(classes))
    else:
        network = deepcopy(original).to("cpu", memory_format=torch.contiguous_format)
    network.names, (width, height) = dict(enumerate(classes)), model.room.tolist()
    if model.room_for(network.args.get("imgsz")) != [width, height]:
        network.args["imgsz"] = width if width == height else [height, width]
    return network


def _grown(model: Extended, classes: int) -> Network:
    original, vetoes = model.original, model.vetoes
    yaml, veto_row = _grown_yaml(model, classes)
    grown = build(yaml)
    for layer in grown.model[veto_row:].modules():
        if isinstance(layer, nn.Conv2d) and layer is not getattr(grown.model[-1].dfl, "conv", None):
            layer.weight.zero_()
            if layer.bias is not None:
                layer.bias.fill_(DISABLED_LOGIT)
    copy_shared(original, grown)
    if model.student.active:
        for own, theirs in _counterparts(unfolded(model.student), grown, original):
            _copy(own, theirs)
    units, lane = torch.arange(len(vetoes)), class_width(original)
    grown.model[veto_row].conv.weight[units, :, 0, 0] = vetoes.weight.cpu()
    _only_add(grown.model[veto_row].bn, units, vetoes.bias.cpu())
    for head in heads(grown):
        for row, layers in zip(model.layout.levels, head.classes, strict=False):
            _lay_lanes(layers, model.channels[row] + units, lane + units)
            layers[-1].weight[: original.nc, lane + units, 0, 0] = -vetoes.classes.T.cpu()
    grown.args = {key: value for key, value in original.args.items() if key not in _CLASS_FILTERS}
    grown.credits = getattr(original, "credits", {})
    grown.orthokeep = {
        "classes": original.nc,
        "head_rows": len(original.yaml["head"]),
        "levels": model.layout.levels,
        "class_width": lane,
        "student": bool(model.student.active),
        "vetoes": len(vetoes),
        "original": original.orthokeep,
    }
    return grown


@torch.no_grad()
def parted(network: Network) -> Extended:
    """So that a further lesson adds no more layers.

    A network that was never grafted, or was trained since, is all original.
    """
    if isinstance(note := network.orthokeep, dict) and "student" in note:
        network.orthokeep = None
        with suppress(LookupError, TypeError, ValueError, AttributeError, RuntimeError):
            model = _parted(network, note)
            again = graft(model, list(network.names.values())).state_dict()
            # Ultralytics rounds the weights to 16 bits whenever it saves a model.
            if all(
                tensor.allclose(again[name], rtol=4e-3, atol=1e-4)
                for name, tensor in network.state_dict().items()
                if tensor.is_floating_point()
            ):
                return model
    return Extended(network)


def _parted(network: Network, note: Any) -> Extended:
    original = cut(network, note["head_rows"], note["levels"], note["classes"], note["class_width"])
    original.orthokeep = note["original"]
    model = Extended(original)
    student = model.student = Student(original, model.layout)
    student.add_classes(network.nc - original.nc)
    if note["student"]:
        student.active += 1
        for own, theirs in _counterparts(student, network, original):
            _copy(theirs, own)
    fold(student)
    units, lane = torch.arange(note["vetoes"]), note["class_width"]
    layer = [one for one in network.model[:-1] if hasattr(one, "bn")][-1]
    lowered = -heads(network)[0].classes[0][-1].weight[: original.nc, lane + units, 0, 0].T
    model.vetoes.extend(layer.conv.weight[units, :, 0, 0], layer.bn.bias[units], lowered)
    return model


def cut(network: Network, head_rows: int, levels: list[int], classes: int, width: int) -> Network:
    """With only its first rows, these inputs of its head, and the first classes and channels.

    The yaml is cut from the network's own, which has been checked for what it would run.
    """
    *rows, detect = deepcopy(network.yaml["head"])
    head = [*rows[: head_rows - 1], [[*map(int, levels)], *detect[1:]]]
    smaller = build(dict(network.yaml, nc=classes, head=head), width)
    copy_shared(network, smaller)
    smaller.names = {index: network.names[index] for index in range(classes)}
    smaller.args, smaller.credits = network.args, getattr(network, "credits", {})
    smaller.orthokeep = None
    return smaller


def _grown_yaml(model: Extended, classes: int) -> tuple[dict[str, Any], int]:
    """And the row of the vetoes."""
    original, layout, yaml = model.original, model.layout, deepcopy(model.original.yaml)
    *rows, detect = yaml["backbone"] + yaml["head"]

    def add(inputs: int | list[int], layer: str, arguments: list[Any], repeats: int = 1) -> int:
        rows.append([inputs, repeats, layer, deepcopy(arguments)])
        return len(rows) - 1

    copies: dict[int, int] = {}
    for row in layout.copied if model.student.active else ():
        given, repeats, layer, arguments = rows[row]
        inputs = [copies.get(one, one) for one in sources(original.model[row])]
        copies[row] = add(
            inputs[0] if isinstance(given, int) else inputs, layer, arguments, repeats
        )

    # Averaging after the convolution, which has no activation, is the same and costs less.
    width = int(_veto_width(model, classes) / _width_multiple(yaml))
    veto_row = add(add(layout.taps, "Concat", [1]), "Conv", [width, 1, 1, "None", 1, 1, False])
    averaged = add(veto_row, "nn.AvgPool2d", [WINDOW, 1, WINDOW // 2, False, False])
    levels, own = [], layout.strides[layout.taps[0]]
    for row in layout.levels:
        fired, stride = averaged, layout.strides[row]
        if stride < own:
            fired = add(fired, "nn.Upsample", [None, own // stride, "nearest"])
        elif stride > own:
            fired = add(fired, "nn.AvgPool2d", [stride // own])
        levels.append(add([row, fired], "Concat", [1]))
    if model.student.active:
        levels += [copies.get(row, row) for row in model.student.levels]
    head = [*rows[len(yaml["backbone"]) :], [levels, *detect[1:]]]
    return dict(yaml, nc=classes, head=head), veto_row


def _veto_width(model: Extended, classes: int) -> int:
    """Ultralytics takes the class branch's width from its first input, so blanks may make room."""
    lanes = _in_eights(max(len(model.vetoes), 1))
    needed = class_width(model.original) + lanes
    if min(classes, _MOST_WIDTH_FROM_CLASSES) >= needed:
        return lanes
    return max(lanes, _in_eights(needed - model.channels[model.layout.levels[0]]))


def _in_eights(channels: int) -> int:
    """Rounded up as Ultralytics rounds every layer's width."""
    return 8 * math.ceil(channels / 8)


def _width_multiple(yaml: dict[str, Any]) -> float:
    if scales := yaml.get("scales"):
        return float(scales[yaml.get("scale") or next(iter(scales))][1])
    return float(yaml.get("width_multiple", 1))


def class_width(network: Network) -> int:
    return int(heads(network)[0].classes[0][-1].in_channels)


def _counterparts(student: Student, grown: Network, original: Network) -> Iterator[tuple[Any, Any]]:
    yield from zip(student.layers, grown.model[len(original.model) - 1 :], strict=False)
    first = len(original.stride)
    for own, theirs in zip(student.each_head(), heads(grown), strict=True):
        yield from zip(own.boxes, theirs.boxes[first:], strict=True)
        yield from zip(own.classes, theirs.classes[first:], strict=True)


def copy_shared(source: Network, target: Network) -> None:
    """Copy what a network and its grown form have in common, in either direction."""
    for given, taking in zip(source.model[:-1], target.model[:-1], strict=False):
        _copy(given, taking)
    for ours, theirs in zip(heads(source), heads(target), strict=True):
        for branches in zip(ours, theirs, strict=True):
            for given, taking in zip(*branches, strict=False):
                _copy(given, taking)


def _copy(source: nn.Module, target: nn.Module) -> None:
    """Between layers of which one may be wider."""
    weights = target.state_dict()
    for name, tensor in source.state_dict().items():
        corner(weights[name], tensor).copy_(corner(tensor, weights[name]))
    for name, layer in source.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            target.get_submodule(name).eps = layer.eps  # type: ignore[assignment]


def corner(larger: Tensor, like: Tensor) -> Tensor:
    return larger[tuple(slice(size) for size in like.shape)]


def _only_add(norm: Any, rows: Tensor, bias: Tensor | float) -> None:
    norm.running_mean[rows], norm.running_var[rows] = 0, 1 - norm.eps
    norm.weight[rows], norm.bias[rows] = 1, bias


def _lay_lanes(layers: Any, inputs: Tensor, lanes: Tensor) -> None:
    """Make a class branch hand these input channels on as they are, but for its activations."""
    for stage in stages_of(layers):
        middle = stage.conv.kernel_size[0] // 2
        if stage.conv.groups > 1:
            stage.conv.weight[inputs, 0, middle, middle] = 1
        else:
            stage.conv.weight[lanes, inputs, middle, middle], inputs = 1, lanes
        _only_add(stage.bn, inputs, 0)

"""From an Ultralytics checkpoint or model to a network that is exactly what its yaml builds.

Ultralytics' trainer builds a model afresh from its yaml, and drops the weights that do not fit. We
build it the same way, so nothing that we save can hold a weight which further training would lose.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from orthokeep.errors import InputError, warn
from orthokeep.vision.models.yolo.library import networks
from orthokeep.vision.models.yolo.unpickling import Record, plain, unpickle

Network = Any  # Ultralytics' `DetectionModel`

_DETECTING = ("Detect", "v10Detect")
_DOWNLOADING = "TorchVision"  # This layer fetches whichever weights its arguments name.
# What a model is, by the start of a telling layer's name. Heads come before the other layers.
_OTHER_MODELS = {
    "YOLOE": "a YOLOE model",
    "World": "a YOLO-World model",
    "RTDETR": "Ultralytics' RT-DETR",
    "Segment": "a segmentation model",
    "Semantic": "a semantic segmentation model",
    "Pose": "a pose model",
    "OBB": "a model of oriented boxes (OBB)",
    "Classify": "a classification model",
    "Depth": "a depth model",
}
# Ultralytics evaluates this entry of the yaml. All of these leave a large value as it is.
_ACTIVATION = re.compile(r"(torch\.)?nn\.(SiLU|ReLU|LeakyReLU|Hardswish|Mish|GELU)\([\d.]*\)")
_SPPF_DEFAULTS = [5, 3, False]  # after the width: kernel size, poolings and shortcut
_TWO_BRANCHES = {"RepConv": ("conv1", "conv2"), "RepVGGDW": ("conv", "conv1")}
_HEADS = ("", "one2one_")
# Releases 8.3.0 to 8.3.16 gave a YOLOv8 the head of YOLO11. We note that in its yaml by this key.
_DEPTHWISE = "depthwise_head"
_STAMP = "orthokeep"
_CREDITS = ("version", "license", "docs")
_SUPPORTED = "only Ultralytics' YOLOs that detect upright boxes are supported"


class Head(NamedTuple):
    """For each level of the feature pyramid, a sequence of layers."""

    boxes: Any
    classes: Any


def read(path: Path) -> tuple[Network, str | None]:
    """The network in a file, and our stamp. Where there is an average (EMA), it is that."""
    content = unpickle(path)
    stored = (content.get("ema") or content.get("model")) if isinstance(content, dict) else content
    if not isinstance(stored, Record):
        raise InputError(f"{path}: holds no Ultralytics model; {_SUPPORTED}")
    network = rebuilt(stored, path)
    if not isinstance(content, dict):
        return network, None
    network.args |= plain(content.get("train_args")) or {}
    network.credits = {key: plain(content[key]) for key in _CREDITS if key in content}
    return network, plain(content.get(_STAMP))


def write(network: Network, path: Path, stamp: str | None = None) -> None:
    """As Ultralytics leaves a finished run, but in 32 bits, so that no weight is rounded."""
    content = {"model": network, "train_args": network.args, "epoch": -1, _STAMP: stamp}
    torch.save(getattr(network, "credits", {}) | content, file := BytesIO())
    path.write_bytes(file.getbuffer())  # torch would report a full disk as a fault of its own


def build(yaml: dict[str, Any], class_width: int | None = None) -> Network:
    """With random weights, frozen, and without using up the caller's random numbers.

    The class branch's width follows from the number of classes. But a model that was fine-tuned on
    another number may have kept its former `class_width`, which is built by posing as that number.
    """
    classes = yaml["nc"]
    with torch.random.fork_rng(devices=[]):
        posed: dict[str, Any] = deepcopy(yaml) | {"nc": class_width or classes}
        posed["head"][-1][3] = ["nc"]
        network = networks().DetectionModel(posed, verbose=False)
        detect = network.model[-1]
        if yaml.get(_DEPTHWISE):
            inputs = [layers[0].conv.in_channels for layers in detect.cv2]
            with patch.object(type(detect), "legacy", False):
                detect.cv3 = type(detect)(posed["nc"], detect.reg_max, False, inputs).cv3
        for head in heads(network):
            for layers in head.classes:
                layers[-1] = nn.Conv2d(layers[-1].in_channels, classes, 1)
    network.nc = network.yaml["nc"] = detect.nc = classes
    network.task, detect.no = "detect", classes + 4 * detect.reg_max
    return network.eval().requires_grad_(False)


def heads(network: Network) -> list[Head]:
    """The head whose boxes go through NMS, and then any second one, which needs none."""
    detect = network.model[-1]
    both = [(getattr(detect, f"{p}cv2", None), getattr(detect, f"{p}cv3", None)) for p in _HEADS]
    return [Head(*branches) for branches in both if branches[0] is not None]


def rebuilt(stored: nn.Module | Record, source: object) -> Network:
    """A copy in 32 bits, with the BatchNorm layers and heads that fusing had removed."""
    try:
        return _rebuilt(stored, source)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise InputError(f"{source}: damaged: its model cannot be built from its yaml") from error


def _rebuilt(stored: nn.Module | Record, source: object) -> Network:
    stored = vars(stored).get("_modules", {}).get("student_model", stored)  # of a distillation
    facts = vars(stored)
    if "yaml" not in facts:
        raise InputError(f"{source}: is a {type(stored).__name__}; {_SUPPORTED}")
    yaml, parts = plain(facts["yaml"]), dict(_parts(stored))
    _check_kind(yaml, source)
    _keep_plain_pooling(yaml, parts)
    weights = dict(_tensors(parts))
    if not any(".one2one_" in name for name in weights):
        yaml.pop("end2end", None)
    last, *_ = (tensor for name, tensor in weights.items() if name.endswith("cv3.0.2.weight"))
    network = build(yaml, class_width=last.shape[1])
    depthwise = {name for name in weights if name.endswith(".cv3.0.0.0.conv.weight")}
    if depthwise - network.state_dict().keys():
        network = build(yaml | {_DEPTHWISE: True}, class_width=last.shape[1])
    if not any(".bn." in name for name in weights):
        warn(
            f"{source}: was saved fused, without its BatchNorm statistics. It predicts as ever, "
            "but further training in Ultralytics starts better from the unfused checkpoint"
        )
        weights = _unfused(weights, network)
    for name in [name for name in weights if name.endswith(".conv.bias")]:
        # YOLO12's first checkpoints have a bias before some BatchNorm layers.
        if (mean := f"{name.removesuffix('conv.bias')}bn.running_mean") in weights:
            weights[mean] = weights[mean].float() - weights.pop(name)
    _check_layers(network, parts, weights, source)
    network.load_state_dict(weights, strict=False)
    for name, layer in network.named_modules():
        if isinstance(layer, nn.BatchNorm2d) and name in parts:
            layer.eps = float(vars(parts[name])["eps"])
    names = plain(facts["names"])
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if sorted(names) != list(range(yaml["nc"])):
        raise InputError(f"{source}: has {len(names)} names for {yaml['nc']} class outputs")
    network.names = {index: str(names[index]) for index in sorted(names)}
    args = facts.get("args") or {}
    network.args = plain(args if isinstance(args, dict) else vars(args))
    network.orthokeep = facts.get("orthokeep")  # See `grafting`.
    return network


def _check_kind(yaml: dict[str, Any], source: object) -> None:
    layers = [row[2] for row in yaml["backbone"] + yaml["head"]]
    for start, kind in _OTHER_MODELS.items():
        if any(layer.startswith(start) for layer in layers):
            raise InputError(f"{source}: is {kind}; {_SUPPORTED}")
    foreign = {name for name in layers[:-1] if not _is_a_layer(name)}
    if foreign := foreign | {layers[-1]}.difference(_DETECTING):
        name = Path(str(yaml.get("yaml_file", "another model"))).stem
        raise InputError(f"{source}: is {name}, with a {min(foreign)} layer; {_SUPPORTED}")
    if (activation := yaml.get("activation")) and not _ACTIVATION.fullmatch(activation):
        raise InputError(f"{source}: the activation {activation!r} is not supported")
    if (channels := yaml.get("channels", 3)) != 3:
        raise InputError(
            f"{source}: takes images of {channels} channels, and only RGB is supported"
        )


def _is_a_layer(name: str) -> bool:
    """Ultralytics calls whatever a row names, so that must be one of its layers or of torch's."""
    found = vars(nn).get(name[3:]) if name.startswith("nn.") else vars(networks()).get(name)
    if not (isinstance(found, type) and issubclass(found, nn.Module)) or name == _DOWNLOADING:
        return name == "Silence"  # which it replaces by `nn.Identity`
    return found.__module__.startswith(("ultralytics.nn.modules.", "torch.nn.modules."))


def _keep_plain_pooling(yaml: dict[str, Any], parts: dict[str, Any]) -> None:
    """Early 8.4 releases left SPPF's first activation out. Today only a longer row builds that."""
    for index, (_, _, layer, arguments) in enumerate(yaml["backbone"] + yaml["head"]):
        if layer == "SPPF" and type(parts.get(f"model.{index}.cv1.act")).__name__ == "Identity":
            arguments += _SPPF_DEFAULTS[len(arguments) - 1 :]


def _check_layers(
    network: Network, parts: dict[str, Any], weights: dict[str, Tensor], source: object
) -> None:
    """Pruning, or swapping an activation by hand, leaves a model that its yaml does not build."""
    built = network.state_dict()
    odd = [
        name
        for name in built | weights
        if not name.endswith("num_batches_tracked")
        and (name not in built or name not in weights or built[name].shape != weights[name].shape)
    ]
    odd += [
        name
        for name, layer in network.named_modules(remove_duplicate=False)  # activations are shared
        if name.endswith(".act") and type(parts.get(name, layer)).__name__ != type(layer).__name__
    ]
    if odd:
        raise InputError(f"{source}: {odd[0]} is not what the model's own yaml builds")


def _parts(module: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Like `named_modules`, for real modules and for records of them alike."""
    yield name, module
    for key, child in vars(module)["_modules"].items():
        if child is not None:
            yield from _parts(child, f"{name}.{key}".lstrip("."))


def _tensors(parts: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, part in parts.items():
        for key, tensor in (vars(part)["_parameters"] | vars(part)["_buffers"]).items():
            if tensor is not None:
                yield f"{name}.{key}", tensor.detach()


def _unfused(weights: dict[str, Tensor], network: Network) -> dict[str, Tensor]:
    """Give each convolution a BatchNorm that only adds its bias."""
    weights = dict(weights)
    if not any(".cv3.0.2." in name for name in weights):  # Only the NMS-free head was kept.
        weights |= {name.replace("one2one_", ""): tensor for name, tensor in weights.items()}
    for name, layer in network.named_modules():
        # Fusing adds up the two branches of YOLOv9's and YOLOv10's re-parameterised layers.
        if branches := _TWO_BRANCHES.get(type(layer).__name__):
            for key in ("weight", "bias"):
                weights[f"{name}.{branches[0]}.conv.{key}"] = weights.pop(f"{name}.conv.{key}")
            idle = layer.get_submodule(branches[1]).conv.weight
            weights[f"{name}.{branches[1]}.conv.weight"] = torch.zeros_like(idle)
            weights[f"{name}.{branches[1]}.conv.bias"] = torch.zeros(len(idle))
        if isinstance(layer, nn.BatchNorm2d):
            bias = weights.pop(f"{name.removesuffix('bn')}conv.bias").float()
            weights[f"{name}.bias"] = bias
            weights[f"{name}.weight"] = torch.ones_like(bias)
            weights[f"{name}.running_mean"] = torch.zeros_like(bias)
            weights[f"{name}.running_var"] = torch.full_like(bias, 1 - layer.eps)
    return weights

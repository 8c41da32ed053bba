"""The tuned detector as ONNX graphs that take the weights which learn as inputs.

They are traced from the very code that runs in PyTorch, and hold for any number of classes.
"""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from orthokeep.vision.models.cells import STRIDES
from orthokeep.vision.models.onnx.tracing import Call, Port, pixels, traced
from orthokeep.vision.models.own.export import simple_padding

if TYPE_CHECKING:
    from onnx import ModelProto

_ROWS, _COLUMNS = 7, 9  # of the coarsest cells, in the example; no other size in it is the same
_CLASSES, _ADDED, _BOXES = 5, 2, 6


def detector_parts(detector: Any) -> tuple["ModelProto", dict[str, "ModelProto"]]:
    """The frozen network, and the small graphs that read its feature maps."""
    detector = deepcopy(detector).to(memory_format=torch.contiguous_format)
    rows = math.ceil(detector.image_size / STRIDES[-1])
    image = pixels([rows * STRIDES[-1]] * 2, fixed=False)
    maps = {
        f"map{number}": _map_port(one.shape[1], one.shape[2] // rows)
        for number, one in enumerate(detector.prepare(image["pixels"].example))
    }
    with simple_padding():
        frozen = traced(Call(detector, lambda own, x: own.prepare(*x)), image, [*maps])
    detector.backbone = detector.describer = None

    def part(
        work: Any, inputs: Mapping[str, Port], weights: Mapping[str, Port], outputs: str
    ) -> Any:
        def on_maps(own: Any, given: Sequence[Tensor]) -> Any:
            count = len(maps) + len(inputs)
            for name, weight in zip(weights, given[count:], strict=True):
                layer, _, key = name.partition(".")
                vars(getattr(own, layer))[key] = weight  # which hides the layer's own
            return work(own, given[: len(maps)], *given[len(maps) : count])

        network = Call(deepcopy(detector), on_maps)
        return traced(network, {**maps, **inputs, **weights}, outputs.split())

    weights = _weight_ports(detector)
    correction = {name: one for name, one in weights.items() if name.startswith("correction")}
    pooling = Port(torch.eye(_CLASSES), [0, 1])
    boxes = Port(torch.rand(_BOXES, 4), [0])
    return frozen, {
        "head": part(
            _ranked, {"pooling": pooling}, weights, "ranked_corners ranked_outputs ordered"
        ),
        "cells": part(_cells, {}, correction, "level0 level1 level2 boxes logits centres strides"),
        "described": part(_embeddings, {"boxes": boxes}, {}, "features"),
    }


def _map_port(channels: int, fineness: int) -> Port:
    return Port(torch.rand(1, channels, _ROWS * fineness, _COLUMNS * fineness), [2, 3])


def _weight_ports(detector: Any) -> dict[str, Port]:
    rows = {"classifier": _CLASSES, "finder": _ADDED}
    ports = {}
    for name, weight in detector.state_dict().items():
        if (layer := name.partition(".")[0]) == "correction":
            ports[name] = Port(weight.clone())
        elif layer in rows and name != "finder.objects":
            ports[name] = Port(torch.rand(rows[layer], *weight.shape[1:]), [0])
    return ports


def _ranked(detector: Any, maps: Sequence[Tensor], pooling: Tensor) -> Any:
    return detector.ranked(maps, pooling)


def _cells(detector: Any, maps: Sequence[Tensor]) -> Any:
    features, boxes, logits, grid = detector.cell_outputs(maps)
    return *features, boxes, logits, *grid


def _embeddings(detector: Any, maps: Sequence[Tensor], boxes: Tensor) -> Any:
    return detector.box_features(maps, [boxes])

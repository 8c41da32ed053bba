"""A classifier as an ONNX graph."""

from collections.abc import Sequence
from copy import deepcopy
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.vision.models.classifier.preprocessing import Preprocessing
from orthokeep.vision.models.onnx.decoding import around_a_classifier
from orthokeep.vision.models.onnx.graphs import prefixed, with_metadata
from orthokeep.vision.models.onnx.tracing import Port, pixels, traced
from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.pytorch.class_rows import of_reported, pooled_by_class

if TYPE_CHECKING:
    from onnx import ModelProto


def classifier_graph(
    model: nn.Module,
    preprocessing: Preprocessing,
    outputs: Sequence[str],
    thresholds: Sequence[float],
    *,
    fixed: bool,
) -> "ModelProto":
    network = _Probabilities(model, preprocessing, outputs)
    graph = traced(network, pixels(preprocessing.input_size[1:]), network.outputs)
    if not fixed:
        graph = around_a_classifier(
            prefixed(graph, "net/"), preprocessing, reported(outputs), thresholds
        )
    return with_metadata(graph, preparation=preprocessing.model_dump())


class _Probabilities(nn.Module):
    outputs = ("probabilities",)

    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing, names: Sequence[str]
    ) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.mean, self.std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]

    def forward(self, given: list[Tensor]) -> Tensor:
        probabilities = self.model((given[0] - self.mean) / self.std).softmax(1)
        return of_reported(pooled_by_class(probabilities, self.names), self.names)


def classifier_parts(
    model: nn.Module, head: nn.Linear, preprocessing: Preprocessing
) -> tuple["ModelProto", "ModelProto"]:
    """The frozen network up to its last layer, and that layer with its weights as inputs."""
    frozen = traced(
        _Features(model, head, preprocessing),
        pixels(preprocessing.input_size[1:]),
        ["map0"],
        quick=True,
    )
    inputs = {
        "map0": Port(torch.rand(1, head.in_features)),
        "classifier.weight": Port(torch.rand(3, head.in_features), [0]),
        "classifier.bias": Port(torch.rand(3), [0]),
        "pooling": Port(torch.rand(3, 3), [0, 1]),
    }
    return frozen, traced(_Head(), inputs, ["pooled"])


class _Features(_Probabilities):
    def __init__(self, model: nn.Module, head: nn.Linear, preprocessing: Preprocessing) -> None:
        super().__init__(deepcopy(model, {id(head): nn.Identity()}), preprocessing, ())

    def forward(self, given: list[Tensor]) -> Tensor:
        return self.model((given[0] - self.mean) / self.std).flatten(1)


class _Head(nn.Module):
    def forward(self, given: list[Tensor]) -> Tensor:
        features, weight, bias, pooling = given
        return F.linear(features, weight, bias).softmax(1) @ pooling

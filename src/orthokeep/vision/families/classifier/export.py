"""A classifier as an ONNX graph."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from orthokeep.errors import InputError
from orthokeep.vision.families.classifier.preprocessing import Preprocessing
from orthokeep.vision.families.onnx_graphs import (
    PILLOW,
    PLANES,
    resized,
    traced,
    with_metadata,
    wrapped,
)

if TYPE_CHECKING:
    from onnx import ModelProto


def classifier_graph(
    model: nn.Module, preprocessing: Preprocessing, classes: Sequence[str], *, fixed: bool
) -> "ModelProto":
    network = _Probabilities(model, preprocessing)
    graph = traced(network, network.outputs, preprocessing.input_size[1:])
    graph = graph if fixed else _with_decoding(graph, preprocessing, classes)
    return with_metadata(graph, preparation=preprocessing.model_dump())


class _Probabilities(nn.Module):
    outputs = ("probabilities",)

    def __init__(self, model: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model = model
        self.mean, self.std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model((pixels - self.mean) / self.std).softmax(1)


def _with_decoding(
    network: "ModelProto", preprocessing: Preprocessing, classes: Sequence[str]
) -> "ModelProto":
    """As timm does: scale the shorter side, and cut out the middle."""
    _, height, width = preprocessing.input_size
    scaled = [int(side / preprocessing.crop_pct) for side in (height, width)]
    mode = preprocessing.crop_mode
    if preprocessing.interpolation not in PILLOW or mode == "border" or height != width:
        raise InputError("ONNX cannot prepare images as this model needs them; export with --fixed")
    reference = "ReduceMin(size)" if mode == "center" else "Identity(size)"
    before = f"""{PLANES}
        reference = {reference}
        wanted = Constant<value=double[2] {{{scaled[0]}, {scaled[1]}}}>()
        enlarged = Mul(size, wanted)
        exact = Div(enlarged, reference)
        fitted = Floor(exact)
        {resized(preprocessing.interpolation)}
        crop = Constant<value=double[2] {{{height}, {width}}}>()
        spare = Sub(fitted, crop)
        two = Constant<value=double {{2}}>()
        half = Div(spare, two)
        corner = Round(half)
        far_corner = Add(corner, crop)
        starts = Cast<to=7>(corner)
        ends = Cast<to=7>(far_corner)
        axes = Constant<value_ints=[2, 3]>()
        pixels = Slice(resized, starts, ends, axes)
    """
    after = """
        second = Constant<value_ints=[1]>()
        scores = ReduceMax<keepdims=0>(probabilities, second)
        classes = ArgMax<axis=1, keepdims=0>(probabilities)
    """
    return wrapped(network, before, after, "", classes)

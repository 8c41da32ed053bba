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
    floats,
    resized,
    traced,
    with_metadata,
    wrapped,
)
from orthokeep.vision.families.probabilities import of_reported, pooled_by_class
from orthokeep.vision.runtime.outputs import reported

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
    graph = traced(network, network.outputs, preprocessing.input_size[1:])
    if not fixed:
        graph = _with_decoding(graph, preprocessing, reported(outputs), thresholds)
    return with_metadata(graph, preparation=preprocessing.model_dump())


class _Probabilities(nn.Module):
    outputs = ("probabilities",)

    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing, names: Sequence[str]
    ) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.mean, self.std = torch.tensor([preprocessing.mean, preprocessing.std])[..., None, None]

    def forward(self, pixels: Tensor) -> Tensor:
        probabilities = self.model((pixels - self.mean) / self.std).softmax(1)
        return of_reported(pooled_by_class(probabilities, self.names), self.names)


def _with_decoding(
    network: "ModelProto",
    preprocessing: Preprocessing,
    classes: Sequence[str],
    thresholds: Sequence[float],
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
    after = f"""
        second = Constant<value_ints=[1]>()
        best_score = ReduceMax<keepdims=0>(probabilities, second)
        best = ArgMax<axis=1, keepdims=0>(probabilities)
        thresholds = Constant<value_floats={floats(thresholds)}>()
        own_threshold = Gather(thresholds, best)
        passes = GreaterOrEqual(best_score, own_threshold)
        scores = Compress<axis=0>(best_score, passes)
        classes = Compress<axis=0>(best, passes)
    """
    return wrapped(network, before, after, "", classes)

"""Our detector as an ONNX graph."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import TYPE_CHECKING, ClassVar, Protocol
from unittest.mock import patch

import torch
from torch import Tensor, nn

from orthokeep.vision.data.scaling import canvas_of, scaled
from orthokeep.vision.models.cells import STRIDES
from orthokeep.vision.models.onnx.decoding import around_a_detector
from orthokeep.vision.models.onnx.graphs import floats, prefixed, with_metadata
from orthokeep.vision.models.onnx.tracing import pixels, traced
from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.pytorch.class_rows import of_reported

if TYPE_CHECKING:
    from onnx import ModelProto

MOST_PROPOSALS = 1000
MOST_DETECTIONS = 300


class Traceable(Protocol):
    classes: list[str]
    image_size: int
    threshold: float
    same_object_iou: ClassVar[float]

    def thresholds(self) -> dict[str, float]: ...

    def prepare(self, images: Tensor) -> Sequence[Tensor]: ...

    def fixed_proposals(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]: ...


def detector_graph(
    detector: Traceable, frame_size: tuple[int, int], *, fixed: bool
) -> "ModelProto":
    width, height = canvas_of([scaled(frame_size, detector.image_size)], STRIDES[-1])
    image = pixels((height, width), fixed=fixed)
    with simple_padding():
        graph = traced(_Proposals(detector), image, _Proposals.outputs)
    graph = graph if fixed else _with_decoding(graph, detector)
    return with_metadata(graph, threshold=detector.threshold, image_size=detector.image_size)


def simple_padding() -> AbstractContextManager[object]:
    return patch("timm.layers.padding.get_same_padding", _same_padding)


def _same_padding(side: object, kernel: int, stride: int, dilation: int) -> int:
    """TensorFlow's padding, for a side that the stride divides, as all of ours are.

    timm works it out from the side, which makes the exporter's formulas grow with every layer.
    """
    return max((kernel - 1) * dilation + 1 - stride, 0)


class _Proposals(nn.Module):
    """The likeliest cells, filled up with empty ones so that their number is fixed."""

    outputs = ("corners", "objectness", "probabilities")

    def __init__(self, detector: Traceable) -> None:
        super().__init__()
        self.detector = deepcopy(detector)
        self.to(memory_format=torch.contiguous_format)

    def forward(self, given: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        inputs = self.detector.prepare(given[0])
        boxes, objectness, probabilities = self.detector.fixed_proposals(inputs)
        classes = len(reported(self.detector.classes))  # older exporters need the sizes
        if classes < len(self.detector.classes):
            best, probabilities = (
                probabilities.amax(1),
                of_reported(probabilities, self.detector.classes),
            )
            objectness = objectness * (probabilities.amax(1) >= best)  # or its class is removed
        rows = 1, MOST_PROPOSALS
        return boxes.view(*rows, 4), objectness.view(rows), probabilities.view(*rows, classes)


def _with_decoding(network: "ModelProto", detector: Traceable) -> "ModelProto":
    names, own = reported(detector.classes), detector.thresholds()
    thresholds = [own[name] for name in names]
    after = f"""
        second = Constant<value_ints=[1]>()
        by_class = Unsqueeze(objectness, second)
        most = Constant<value_ints=[{MOST_DETECTIONS}]>()
        overlap = Constant<value_floats=[{detector.same_object_iou}]>()
        threshold = Constant<value_floats={floats([min(thresholds)])}>()
        picks = NonMaxSuppression(corners, by_class, most, overlap, threshold)
        third = Constant<value_int=2>()
        kept = Gather<axis=1>(picks, third)

        last = Constant<value_ints=[2]>()
        probability = ReduceMax<keepdims=0>(probabilities, last)
        root = Sqrt(probability)
        all_scores = Mul(objectness, root)
        kept_scores = Gather<axis=1>(all_scores, kept)
        count = Shape(kept)
        flat_scores = Squeeze(kept_scores, first)
        ordered, order = TopK(flat_scores, count)
        ranked = Gather(kept, order)
        best = ArgMax<axis=2, keepdims=0>(probabilities)
        flat_best = Squeeze(best, first)
        ranked_classes = Gather(flat_best, ranked)
        thresholds = Constant<value_floats={floats(thresholds)}>()
        own_thresholds = Gather(thresholds, ranked_classes)
        passes = GreaterOrEqual(ordered, own_thresholds)
        flat_corners = Squeeze(corners, first)
        ranked_corners = Gather(flat_corners, ranked)
    """
    return around_a_detector(prefixed(network, "net/"), detector.image_size, after, names)

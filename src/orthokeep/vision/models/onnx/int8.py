"""Putting the frozen network into 8 bits, so that its features stay what the statistics describe.

Matrix products are scaled afresh for each image. Convolutions get fixed ranges from the images.
Whatever shift is then left in a feature's mean is taken out.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, load, numpy_helper
from onnxruntime import quantization

from orthokeep.arrays import Floats
from orthokeep.errors import warn
from orthokeep.vision.models.onnx.files import parsed
from orthokeep.vision.models.onnx.graphs import quietly
from orthokeep.vision.models.onnx.sessions import Session

# Weights have 7 bits, since with 8 the sums overflow on x86 processors that lack VNNI.
_OPTIONS = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
_BETWEEN_CONVOLUTIONS = ("Relu", "Add", "MaxPool")
_IN_A_YOLO = (*_BETWEEN_CONVOLUTIONS, "Sigmoid", "Mul", "Concat", "Resize", "Split")
_MOST_NOISE = 0.3  # in a feature map, as a share of its own deviation


def quantised(frozen: bytes, images: Sequence[Floats], *, of_a_yolo: bool) -> ModelProto:
    model = _smoothed(frozen, images)
    between = _IN_A_YOLO if of_a_yolo else _BETWEEN_CONVOLUTIONS
    if nodes := _with_those_between(
        model, _of_a_yolo(model) if of_a_yolo else _bearing(model), between
    ):
        ranges = {"calibration_data_reader": _Reader(images), "nodes_to_quantize": nodes}
        # onnxruntime 1.18 needs the range of every Softmax, also of one that it leaves alone.
        kinds, unsigned = ["Conv", "Softmax", *between], quantization.QuantType.QUInt8
        model = _in_8_bits(
            model, quantization.quantize_static, kinds, activation_type=unsigned, **ranges
        )
    model = _in_8_bits(model, quantization.quantize_dynamic, ["MatMul"])
    if not any(node.op_type in ("MatMulInteger", "QuantizeLinear") for node in model.graph.node):
        warn("none of this network's layers can go into 8 bits, so it is no faster")
    shifts, noises = _departures(_maps(frozen, images), _maps(model.SerializeToString(), images))
    if (
        noise := noises[-1] if of_a_yolo else max(noises)
    ) > _MOST_NOISE:  # A YOLO's last map has its logits.
        warn(
            f"in 8 bits, this network's features are off by {noise:.0%} of their spread, which is "
            "likely to cost accuracy; evaluate it, or export it without --int8"
        )
    return _shifted(model, shifts)


def _bearing(model: ModelProto) -> list[NodeProto]:
    """The convolutions that bear 8 bits.

    A network with depthwise ones, such as MobileNet, does not, so only what follows it is taken.
    Nor does the one that cuts an image into a transformer's patches.
    """
    chosen = list[NodeProto]()
    for node in (one for one in model.graph.node if one.op_type == "Conv"):
        own = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        if own.get("group", 1) > 1:
            chosen.clear()
        elif max(own.get("strides", [1])) <= 2:
            chosen.append(node)
    return chosen


def _of_a_yolo(model: ModelProto) -> list[NodeProto]:
    """All but the first two, which lose the most, and those that give its scores and boxes."""
    last = {node.input[0] for node in model.graph.node if node.op_type == "Reshape"}
    convolutions = [one for one in model.graph.node if one.op_type == "Conv"]
    return [one for one in convolutions[2:] if one.output[0] not in last]


def _with_those_between(
    model: ModelProto, convolutions: Sequence[NodeProto], kinds: Sequence[str]
) -> list[str]:
    """Their names, and those of the nodes that read nothing else."""
    chosen = {node.output[0]: node.name for node in convolutions}
    for node in model.graph.node:
        read = node.input[:1] if node.op_type in ("Resize", "Split") else node.input
        if node.op_type in kinds and chosen.keys() >= {*read}:
            chosen |= dict.fromkeys(node.output, node.name)
    return [*dict.fromkeys(chosen.values())]


def _smoothed(frozen: bytes, images: Sequence[Floats]) -> ModelProto:
    """With part of each input channel's range moved into the weights, as in SmoothQuant.

    A transformer has a few huge channels, beside which the others would round to nothing.
    """
    model = parsed(frozen)
    graph, weights = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    products = [n for n in graph.node if n.op_type == "MatMul" and n.input[1] in weights]
    products = [one for one in products if len(weights[one.input[1]].dims) == 2]
    for node, peak in zip(
        products, _peaks(frozen, [n.input[0] for n in products], images), strict=True
    ):
        weight, name = numpy_helper.to_array(weights[node.input[1]]), f"{node.output[0]}/smoothed"
        scale = np.sqrt(peak.clip(1e-3 * peak.max() + 1e-12) / np.abs(weight).max(1).clip(1e-5))
        graph.initializer.append(numpy_helper.from_array(weight * scale[:, None], f"{name}/weight"))
        graph.initializer.append(numpy_helper.from_array(1 / scale, f"{name}/scale"))
        scaling = helper.make_node("Mul", [node.input[0], f"{name}/scale"], [name], name)
        node.input[:] = name, f"{name}/weight"
        graph.node.insert([*graph.node].index(node), scaling)
    used = {name for node in graph.node for name in node.input}
    for tensor in [one for one in graph.initializer if one.name not in used]:
        graph.initializer.remove(tensor)
    return model


def _peaks(frozen: bytes, names: Sequence[str], images: Sequence[Floats]) -> list[Floats]:
    """For each of these tensors, the largest magnitude in each channel."""
    model, unique = parsed(frozen), [*dict.fromkeys(names)]
    count = len(model.graph.output)
    model.graph.output.extend(
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in unique
    )
    session = Session(model.SerializeToString())
    peaks: dict[str, Any] = dict.fromkeys(unique, 0)
    for pixels in images if names else ():
        for name, one in zip(unique, session({"pixels": pixels})[count:], strict=True):
            peaks[name] = np.maximum(peaks[name], np.abs(one).reshape(-1, one.shape[-1]).max(0))
    return [peaks[name] for name in names]


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, images: Sequence[Floats]) -> None:
        self._feeds = ({"pixels": one} for one in images)

    def get_next(self) -> dict[str, Floats] | None:
        return next(self._feeds, None)


def _in_8_bits(
    model: ModelProto, how: Callable[..., None], kinds: list[str], **options: Any
) -> ModelProto:
    with TemporaryDirectory() as folder, quietly():
        (path := Path(folder, "model.onnx")).write_bytes(model.SerializeToString())
        how(path, path, op_types_to_quantize=kinds, **_OPTIONS, **options)
        return load(path)


def _maps(graph: bytes, images: Sequence[Floats]) -> list[Floats]:
    """Each as (channels, places), over all the images."""
    session = Session(graph)
    each = zip(*(session({"pixels": pixels}) for pixels in images), strict=True)
    return [np.hstack([one.reshape(one.shape[1], -1) for one in own]) for own in each]


def _departures(
    wanted: Sequence[Floats], found: Sequence[Floats]
) -> tuple[list[Floats], list[float]]:
    """Each map's shift by channel, and the noise that is left in each."""
    errors = [right - rough for right, rough in zip(wanted, found, strict=True)]
    pairs = zip(errors, wanted, strict=True)
    shares = (error.var(1).sum() / (right.var(1).sum() + 1e-12) for error, right in pairs)
    return [error.mean(1) for error in errors], [float(one) ** 0.5 for one in shares]


def _shifted(model: ModelProto, shifts: Sequence[Floats]) -> ModelProto:
    graph = model.graph
    for port, shift in zip(graph.output, shifts, strict=True):
        rough, offset = f"{port.name}/rough", f"{port.name}/shift"
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [rough if name == port.name else name for name in names]
        spatial = len(port.type.tensor_type.shape.dim) - 2
        graph.initializer.append(numpy_helper.from_array(shift.reshape(-1, *[1] * spatial), offset))
        graph.node.append(helper.make_node("Add", [rough, offset], [port.name]))
    return model

"""The parts of an ONNX export that families share: resizing, and naming the classes.

What runs before and after the traced network is written in ONNX's own text syntax.
"""

import io
import json
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING

from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.protocols import Predictor

if TYPE_CHECKING:
    from onnx import ModelProto

VERSION = 1  # of the metadata
OPSET = 18  # the first whose Resize smooths as Pillow does

_IMAGE = "uint8[height, width, 3] image"
PLANES = """
    bytes = Transpose<perm=[2, 0, 1]>(image)
    first = Constant<value_ints=[0]>()
    batch = Unsqueeze(bytes, first)
    planes = Cast<to=1>(batch)
    sides = Shape<end=2>(image)
    size = Cast<to=11>(sides)
"""
PILLOW = {
    "bilinear": 'mode="linear", antialias=1, exclude_outside=1',
    "bicubic": 'mode="cubic", cubic_coeff_a=-0.5, antialias=1, exclude_outside=1',
    "nearest": 'mode="nearest", nearest_mode="round_prefer_ceil"',
}


def resized(interpolation: str) -> str:
    """From `planes` to the size `fitted`. Pillow goes across and then down, in whole bytes."""

    def along(axis: int, source: str, side: str, result: str) -> str:
        return f"""
            exact{axis} = Resize<axes=[{axis}], {PILLOW[interpolation]}>({source}, , , {side})
            lifted{axis} = Add(exact{axis}, one_half)
            whole{axis} = Floor(lifted{axis})
            {result} = Clip(whole{axis}, black, white)
        """

    return f"""
        scaled = Cast<to=7>(fitted)
        new_height, new_width = Split<num_outputs=2>(scaled)
        black = Constant<value_float=0.0>()
        one_half = Constant<value_float=0.5>()
        white = Constant<value_float=255.0>()
        {along(3, "planes", "new_width", "narrowed")}
        {along(2, "narrowed", "new_height", "lowered")}
        resized = Div(lowered, white)
    """


def floats(values: Iterable[float]) -> str:
    return f"[{', '.join(f'{value:f}' for value in values)}]"


def prefixed(network: "ModelProto", prefix: str) -> "ModelProto":
    """In place, so that it can join other graphs. Its inputs and outputs keep their names."""

    def marked(name: str) -> str:
        return prefix + name.removeprefix(prefix)

    graph = network.graph
    ports = {"", *(one.name for one in (*graph.input, *graph.output))}
    for node in graph.node:
        node.name = marked(node.name or node.output[0])
        for names in (node.input, node.output):
            names[:] = [name if name in ports else marked(name) for name in names]
    for tensor in graph.initializer:
        tensor.name = marked(tensor.name)
    del graph.value_info[:]
    return network


def extended(network: "ModelProto", ports: str, before: str, after: str) -> "ModelProto":
    """In place, with these inputs and outputs, and the nodes `before` and `after` its own."""
    import onnx

    outer, graph = onnx.parser.parse_graph(f"orthokeep {ports} {{ {before} }}"), network.graph
    for place, node in enumerate(outer.node):
        graph.node.insert(place, node)
    graph.node.extend(onnx.parser.parse_graph(f"g () => () {{ {after} }}").node)
    del graph.input[:], graph.output[:]
    graph.input.extend(outer.input)
    graph.output.extend(outer.output)
    graph.name = outer.name
    return network


def wrapped(
    network: "ModelProto", before: str, after: str, outputs: str, classes: Sequence[str]
) -> "ModelProto":
    """Extended, so that it takes an image and names what it finds."""
    import onnx

    outputs += "float[objects] scores, int64[objects] classes, string[objects] names"
    encoded = [name.encode() for name in classes]
    names = onnx.helper.make_tensor("class_names", onnx.TensorProto.STRING, [len(encoded)], encoded)  # type: ignore[arg-type]
    network.graph.initializer.append(names)
    after += "names = Gather(class_names, classes)"
    return extended(network, f"({_IMAGE}) => ({outputs})", before, after)


def with_classes(graph: "ModelProto", adapter: Predictor) -> "ModelProto":
    """With the metadata that every export has."""
    own = {"thresholds": dict(adapter.class_thresholds)} if adapter.class_thresholds else {}
    return with_metadata(graph, version=VERSION, classes=reported(adapter.classes), **own)


def with_metadata(graph: "ModelProto", **about: object) -> "ModelProto":
    for key, value in about.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return graph


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter and the quantiser give advice that a user cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)

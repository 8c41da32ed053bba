"""The parts of an ONNX export that families share: tracing, resizing and naming the classes.

What runs before and after the traced network is written in ONNX's own text syntax.
"""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from onnx import ModelProto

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


def floats(values: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:f}' for value in values)}]"


def wrapped(
    network: "ModelProto", before: str, after: str, outputs: str, classes: Sequence[str]
) -> "ModelProto":
    import onnx

    ports = [one.name for one in (*network.graph.input, *network.graph.output)]
    inner = onnx.compose.add_prefix_graph(network.graph, "net/")
    for node in inner.node:
        for names in (node.input, node.output):
            names[:] = [name[4:] if name[4:] in ports else name for name in names]
    outputs += "float[objects] scores, int64[objects] classes, string[objects] names"
    graph = onnx.parser.parse_graph(f"orthokeep ({_IMAGE}) => ({outputs}) {{ {before} }}")
    after += "names = Gather(class_names, classes)"
    graph.node.extend([*inner.node, *onnx.parser.parse_graph(f"g () => () {{ {after} }}").node])
    encoded = [name.encode() for name in classes]
    names = onnx.helper.make_tensor("class_names", onnx.TensorProto.STRING, [len(encoded)], encoded)  # type: ignore[arg-type]
    graph.initializer.extend([*inner.initializer, names])
    network.graph.CopyFrom(graph)
    return network


def with_metadata(graph: "ModelProto", **about: object) -> "ModelProto":
    for key, value in about.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return graph


def traced(
    network: nn.Module, outputs: Sequence[str], size: Sequence[int], stride: int | None = None
) -> "ModelProto":
    """With a `stride`, the input's sides may be any multiples of it."""
    import onnx

    example, modern = (torch.rand(1, 3, *size),), torch.__version__ >= "2.9"
    options: dict[str, Any] = {"input_names": ["pixels"], "output_names": [*outputs]}
    if stride and modern:
        sides = (stride * torch.export.Dim(name, min=1) for name in ("rows", "columns"))
        options["dynamic_shapes"] = (dict(enumerate(sides, 2)),)
    elif stride:
        options["dynamic_axes"] = {"pixels": {2: "height", 3: "width"}}
    file: Any = None if modern else io.BytesIO()
    with _quietly(), torch.no_grad():
        program = torch.onnx.export(network.eval(), example, file, opset_version=OPSET, **options)
    graph = program.model_proto if program else onnx.load_from_string(file.getvalue())
    for node in graph.graph.node:  # which hold stack traces, with this machine's paths
        del node.metadata_props[:]
        node.doc_string = ""
    return graph


@contextmanager
def _quietly() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)

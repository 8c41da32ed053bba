"""`export`: a model as ONNX."""

import re
from pathlib import Path
from typing import TypedDict

from orthokeep.errors import InputError, about, extra
from orthokeep.io.files import StrPath, check_writable, replacing
from orthokeep.vision.families.onnx_graphs import with_metadata
from orthokeep.vision.models.loading import ModelSource, name_of, open_model, path_of
from orthokeep.vision.runtime.outputs import reported

_VERSION = 1  # of the metadata


class Exported(TypedDict):
    classes: list[str]
    inputs: dict[str, list[int | str]]  # their shapes
    outputs: dict[str, list[int | str]]


def export(model: ModelSource, out: StrPath, *, fixed: str | None = None) -> Exported:
    """Write a graph that takes an image of any size, and gives what `predict` gives.

    Args:
        fixed: The frames' size, such as "1080x512", for a graph with fixed shapes and no decoding.
    """
    with extra("onnx"):
        import onnx

    check_writable(Path(out))
    if (path := path_of(model)) and Path(out).resolve() == path.resolve():
        raise InputError(f"{out}: is the model itself; choose another file")
    if not (size := re.fullmatch(r"([1-9]\d{0,4})[xX×]([1-9]\d{0,4})", fixed or "1080x512")):
        raise InputError(f"the fixed size must be WIDTHxHEIGHT, such as 1080x512, not {fixed!r}")
    adapter = open_model(model, "cpu", with_memory=False).adapter
    with about(name_of(model)):
        graph = adapter.onnx_graph((int(size[1]), int(size[2])), fixed=bool(fixed))
    classes = reported(adapter.classes)
    own = {"thresholds": dict(adapter.own_thresholds)} if adapter.own_thresholds else {}
    with_metadata(graph, version=_VERSION, classes=classes, **own)
    onnx.checker.check_model(graph, full_check=True)
    with replacing(Path(out)) as temporary:
        temporary.write_bytes(graph.SerializeToString())
    inputs, outputs = (
        {
            one.name: [d.dim_value or d.dim_param for d in one.type.tensor_type.shape.dim]
            for one in ports
        }
        for ports in (graph.graph.input, graph.graph.output)
    )
    return {"classes": classes, "inputs": inputs, "outputs": outputs}

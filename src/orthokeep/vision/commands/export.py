"""`export`: a model as ONNX."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from orthokeep.core.memory.memory import Memory, blank, header_of
from orthokeep.core.memory.settings import resolve
from orthokeep.errors import InputError, about, extra
from orthokeep.io.files import StrPath, check_apart, check_writable, locked, replacing
from orthokeep.vision.data import photos_in, spread
from orthokeep.vision.models.inference.views import view_of
from orthokeep.vision.models.loading import ModelSource, name_of, open_model, path_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.onnx import ONNX, adapter_of
from orthokeep.vision.models.onnx.graphs import with_classes
from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.protocols import Exportable, LearnableExportable, Steppable
from orthokeep.vision.models.saving.history import History
from orthokeep.vision.models.saving.storage import is_empty

if TYPE_CHECKING:
    from orthokeep.vision.models.onnx.adapters import Exported as ExportedAdapter

_CALIBRATING = 32  # images, at most


class Exported(TypedDict):
    classes: list[str]
    inputs: dict[str, list[int | str]]  # their shapes
    outputs: dict[str, list[int | str]]


def export(
    model: ModelSource,
    out: StrPath,
    *,
    fixed: str | None = None,
    learnable: bool = False,
    int8: StrPath | None = None,
    image_size: int | None = None,
) -> Exported:
    """Write a graph that takes an image of any size, and gives what `predict` gives.

    Args:
        fixed: The frames' size, such as "1080x512", for a graph with fixed shapes and no decoding.
        learnable: Whether it can go on learning, without PyTorch. Its memory is written beside it.
        int8: Images of the scene, with which the frozen network is put into 8 bits.
        image_size: For a YOLO, the size at which it is to run, if it was trained at another.
    """
    with extra("onnx"):
        import onnx

    check_writable(Path(out))
    check_apart([Path(out)], [path_of(model)])
    if Path(out).suffix != ONNX and not is_empty(Path(out)):
        raise InputError(f"{out}: exists, and is no export; give a name that ends in {ONNX}")
    if not (size := re.fullmatch(r"([1-9]\d{0,4})[xX×]([1-9]\d{0,4})", fixed or "1080x512")):
        raise InputError(f"the fixed size must be WIDTHxHEIGHT, such as 1080x512, not {fixed!r}")
    if fixed and (learnable or int8 is not None):
        raise InputError("--fixed takes neither --learnable nor --int8")
    if (learnable or int8 is not None) and Path(out).suffix != ONNX:
        raise InputError(f"{out}: give a name that ends in {ONNX}, by which it is recognised")
    opened = open_model(model, "cpu", with_memory=learnable)
    with about(name_of(model)):
        adapter = Steppable.of(opened.at_size(image_size).adapter)
        memory = _memory_to_export(LearnableExportable.of(adapter), opened) if learnable else None
    if learnable or int8 is not None:
        exported = _in_parts(adapter, int8, name_of(model))
        graph = onnx.load_from_string(b"".join(exported.serialised()))
    else:
        with about(name_of(model)):
            graph = Exportable.of(adapter).onnx_graph(
                (int(size[1]), int(size[2])), fixed=bool(fixed)
            )
        with_classes(graph, adapter)
    onnx.checker.check_model(graph, full_check=True)
    with locked(Path(out)):
        if memory:
            Model(exported, memory, history=History(opened.history.entries)).save(out)
        else:
            with replacing(Path(out)) as temporary:
                temporary.write_bytes(graph.SerializeToString())
    inputs, outputs = (
        {
            one.name: [d.dim_value or d.dim_param for d in one.type.tensor_type.shape.dim]
            for one in ports
        }
        for ports in (graph.graph.input, graph.graph.output)
    )
    return {"classes": reported(adapter.classes), "inputs": inputs, "outputs": outputs}


def _memory_to_export(adapter: LearnableExportable, model: Model) -> Memory:
    """Only class statistics, since no layer of an export takes steps."""
    if not (statistics := model.statistics or adapter.stand_in_statistics()):
        raise InputError(
            f"{adapter.lacking}, and it needs a memory with class statistics; `remember --method "
            "auto` makes one"
        )
    header = header_of(
        model.memory if model.memory and model.statistics else blank(resolve("auto"), ())
    )
    return Memory(header.model_copy(update={"layers": {}, "free": []}), {}, statistics)


def _in_parts(adapter: Steppable, int8: StrPath | None, name: str) -> "ExportedAdapter":
    with extra("onnx"):
        from orthokeep.vision.models.onnx.int8 import quantised

    photos = [] if int8 is None else spread(photos_in(int8), _CALIBRATING)
    with about(name):
        exported = adapter_of(parts := LearnableExportable.of(adapter).learnable_graphs())
    if photos:
        pixels = [exported.pixels(view_of(exported, one).picture()) for one in photos]
        parts = parts.with_frozen(
            quantised(parts.frozen.content(), pixels, of_a_yolo=bool(parts.about.letterbox))
        )
    return adapter_of(parts.narrowed())

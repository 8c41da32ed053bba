"""`export`: a model as ONNX."""

import io
import json
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.errors import InputError, extra
from orthokeep.io.files import StrPath, check_writable, replacing
from orthokeep.vision.families.classifier.classifier import Classifier, Preparation
from orthokeep.vision.families.detector.detector import MOST_PROPOSALS, Detector
from orthokeep.vision.inference.views import canvas_for
from orthokeep.vision.model import load_detector

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18  # the first whose Resize smooths as Pillow does


class Exported(TypedDict):
    classes: list[str]
    inputs: dict[str, list[int | str]]  # their shapes
    outputs: dict[str, list[int | str]]


def export(model: StrPath, out: StrPath, *, fixed: str | None = None) -> Exported:
    """Write a graph that takes an image of any size, and gives what `predict` gives.

    Args:
        fixed: The frames' size, such as "1080x512", for a graph with fixed shapes and no decoding.
    """
    with extra("onnx"):
        import onnx

        from orthokeep.vision.runtime import onnx_graph

    check_writable(Path(out))
    if Path(out).resolve() == Path(model).resolve():
        raise InputError(f"{out}: is the model itself; choose another file")
    if not (size := re.fullmatch(r"([1-9]\d{0,4})[xX×]([1-9]\d{0,4})", fixed or "1080x512")):
        raise InputError(f"the fixed size must be WIDTHxHEIGHT, such as 1080x512, not {fixed!r}")
    own = load_detector(model, torch.device("cpu"))
    if isinstance(own, Detector):
        width, height = canvas_for([(int(size[1]), int(size[2]))], own)
        graph = _traced(_Proposals(own), (height, width), any_size=fixed is None)
        graph = graph if fixed else onnx_graph.around_detector(graph, own)
        about: dict[str, object] = {"threshold": own.threshold, "image_size": own.image_size}
    else:
        assert isinstance(own, Classifier)
        assert isinstance(own.transform, Preparation)
        graph = _traced(_Chances(own.model, own.transform), own.transform.input_size[1:])
        graph = graph if fixed else onnx_graph.around_classifier(graph, own.transform, own.classes)
        about = {"preparation": own.transform.model_dump()}
    about |= {"version": 1, "classes": own.classes}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in about.items()})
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
    return {"classes": own.classes, "inputs": inputs, "outputs": outputs}


class _Proposals(nn.Module):
    """The likeliest cells, filled up with empty ones so that their number is fixed."""

    outputs = ("corners", "objectness", "probabilities")

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector.to(memory_format=torch.contiguous_format)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.detector.prepare(pixels)
        cells = self.detector.locator(features)
        padded = F.pad(cells.objectness.sigmoid(), (0, MOST_PROPOSALS))
        objectness, chosen = padded.topk(MOST_PROPOSALS)
        boxes = F.pad(cells.boxes()[0], (0, 0, 0, MOST_PROPOSALS))[chosen[0]]
        probabilities = self.detector.classify(features, [boxes]).softmax(1)
        rows, classes = (1, MOST_PROPOSALS), len(self.detector.classes)  # for older exporters
        return boxes.view(*rows, 4), objectness.view(rows), probabilities.view(*rows, classes)


class _Chances(nn.Module):
    outputs = ("probabilities",)

    def __init__(self, model: nn.Module, preparation: Preparation) -> None:
        super().__init__()
        self.model = model
        self.mean, self.std = torch.tensor([preparation.mean, preparation.std])[..., None, None]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model((pixels - self.mean) / self.std).softmax(1)


def _traced(
    network: _Proposals | _Chances, size: tuple[int, ...], *, any_size: bool = False
) -> "ModelProto":
    import onnx

    example, modern = (torch.rand(1, 3, *size),), torch.__version__ >= "2.9"
    options: dict[str, Any] = {"input_names": ["pixels"], "output_names": [*network.outputs]}
    if any_size and modern:
        sides = (Detector._stride * torch.export.Dim(name, min=1) for name in ("rows", "columns"))
        options["dynamic_shapes"] = (dict(enumerate(sides, 2)),)
    elif any_size:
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

"""Ultralytics' own ONNX exports. They detect as its `predict` does, and nothing more."""

from ast import literal_eval
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from onnx import ModelProto, helper
from pydantic import BaseModel, BeforeValidator

from orthokeep.arrays import Floats
from orthokeep.errors import InputError
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.data.scaling import opencv
from orthokeep.vision.models import yolo_defaults
from orthokeep.vision.models.letterbox import Letterbox, letterbox_in
from orthokeep.vision.models.onnx.plain import WholeGraph
from orthokeep.vision.models.onnx.preparation import Side
from orthokeep.vision.models.onnx.sessions import Session, planes_of
from orthokeep.vision.models.outputs import outputs_named
from orthokeep.vision.models.settings import Traits

_SUPPORTED = "only Ultralytics' YOLOs that detect upright boxes in RGB images are supported"


def _literal(text: str) -> object:
    try:
        return literal_eval(text)
    except (SyntaxError, MemoryError, RecursionError, TypeError) as error:
        raise ValueError("is damaged") from error


_Written = BeforeValidator(_literal)


class _Metadata(BaseModel):
    """Ultralytics writes each value as Python prints it."""

    names: Annotated[dict[int, str | int], _Written]
    imgsz: Annotated[tuple[Side, Side], _Written]  # the height and the width
    stride: Side
    task: str
    head: str = ""
    description: str = ""
    channels: int = 3
    end2end: bool = False
    args: Annotated[dict[str, Any], _Written] = {}


def is_theirs(metadata: Mapping[str, str]) -> bool:
    return metadata.keys() >= {"names", "imgsz", "task"}


def metadata_for(names: Sequence[str], room: Sequence[int], stride: int) -> dict[str, str]:
    """With which Ultralytics runs a graph of ours that has done its own NMS."""
    about = {"names": dict(enumerate(names)), "imgsz": [*room[::-1]], "stride": stride}
    about |= {"task": "detect", "head": "Detect", "batch": 1, "channels": 3, "end2end": True}
    return {key: str(value) for key, value in about.items()}


class UltralyticsExport(WholeGraph):
    threshold = yolo_defaults.THRESHOLD
    traits = Traits(background=0, scales_frames=True)

    def __init__(self, graph: ModelProto, metadata: Mapping[str, str]) -> None:
        about = _Metadata.model_validate(metadata)
        if about.task != "detect":
            raise InputError(f"is Ultralytics' model for the task {about.task!r}; {_SUPPORTED}")
        if "RTDETR" in about.head or "DETR" in about.description.partition(" trained")[0].upper():
            raise InputError(f"is Ultralytics' RT-DETR; {_SUPPORTED}")
        if about.channels != 3:
            raise InputError(f"takes images of {about.channels} channels; {_SUPPORTED}")
        if sorted(about.names) != [*range(len(about.names) or 1)] or not graph.graph.input:
            raise InputError("damaged: it lacks its input, or the names of some classes")
        self.classes = outputs_named([str(about.names[n]) for n in range(len(about.names))])
        port, self._room = graph.graph.input[0], about.imgsz[::-1]
        batch, *sides = (one.dim_value for one in port.type.tensor_type.shape.dim)
        self._input, self._batch = port.name, batch or 1
        self._dtype = helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        self._stride = None if all(sides) else about.stride
        self._suppresses = about.end2end or bool(about.args.get("nms"))
        self._session = Session(graph.SerializeToString(), None, keeps_ram=True)

    def network_summary(self) -> tuple[str, int]:
        return "Ultralytics' ONNX export", max(self._room)

    def prepare_images(self, images: Sequence[Any]) -> list[Any]:
        image = np.asarray(images[0])
        letterbox = Letterbox.of(image.shape[1], image.shape[0], self._room, self._stride)
        return [planes_of(letterbox.pixels(image)), np.array([letterbox])]

    def detections(self, inputs: Sequence[Any]) -> Detections:
        pixels = inputs[0].astype(self._dtype, copy=False)
        batch = pixels if self._batch == 1 else pixels.repeat(self._batch, 0)
        rows = self._session({self._input: batch})[0][0].astype(np.float32, copy=False)
        if self._suppresses or rows.shape[1:] == (6,):
            found = Detections(rows[:, :4], rows[:, 5].astype(np.int64), rows[:, 4])
            found = found.above(yolo_defaults.LOWEST_SCORE)
        elif len(rows) == 4 + len(self.classes):
            found = _suppressed(rows[:4].T, rows[4:])
        else:
            raise InputError("the ONNX model's output does not fit its list of classes")
        return Detections(letterbox_in(inputs).to_image(found.boxes), found.classes, found.scores)


def _suppressed(boxes: Floats, scores: Floats) -> Detections:
    """From each cell's middle and sides, and (classes, cells). A cell gives its best class only."""
    best, floor = scores.max(0), yolo_defaults.LOWEST_SCORE
    (likely,) = (best > floor).nonzero()
    middles, sides = np.hsplit(boxes[likely], 2)
    best, classes, corners = best[likely], scores[:, likely].argmax(0), middles - sides / 2
    kept = opencv().dnn.NMSBoxesBatched(
        np.hstack([corners, sides]), best, classes, floor, yolo_defaults.SAME_OBJECT_IOU
    )
    found = Detections(np.hstack([corners, corners + sides]), classes, best)
    return found.at(np.array(kept[: yolo_defaults.MOST_DETECTIONS], np.int64))

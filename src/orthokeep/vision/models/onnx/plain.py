"""An export that was made without `--learnable`. It detects, and nothing more."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from onnx import ModelProto
from typing_extensions import Self

from orthokeep.errors import InputError
from orthokeep.vision.data.boxes import EVERYWHERE, Detections, as_boxes
from orthokeep.vision.models.cells import MIN_OBJECTNESS
from orthokeep.vision.models.onnx.files import Metadata
from orthokeep.vision.models.onnx.sessions import Session
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.models.settings import Traits


class WholeGraph(Predictor):
    _session: Session

    def copy(self) -> Self:
        return copy(self)

    @property
    def device(self) -> str | None:
        return self._session.device

    def move_to(self, device: str | None) -> None:
        self._session = self._session.on(device)


class PlainExport(WholeGraph):
    def __init__(self, graph: ModelProto, metadata: Mapping[str, Any]) -> None:
        if [one.name for one in graph.graph.input] != ["image"]:
            raise InputError("was exported with --fixed, which leaves the decoding to your program")
        self._about = about = Metadata.model_validate(metadata)
        self.classes, self.threshold, self.class_thresholds = (
            about.classes,
            about.threshold,
            about.thresholds,
        )
        self.traits = Traits(has_boxes=not about.preparation, background=0, scales_frames=True)
        for node in graph.graph.node:  # The commands apply the thresholds, and may lower them.
            if (
                least := {"threshold": MIN_OBJECTNESS, "thresholds": 0}.get(node.output[0])
            ) is not None:
                node.attribute[0].floats[:] = [least] * len(node.attribute[0].floats)
        self._session = Session(graph.SerializeToString(), None)

    def prepare_images(self, images: Sequence[Any]) -> Any:
        return np.ascontiguousarray(images[0])

    def detections(self, inputs: Any) -> Detections:
        *boxes, scores, classes, _ = self._session({"image": inputs})
        return Detections(boxes[0] if boxes else as_boxes(EVERYWHERE), classes, scores)

    def network_summary(self) -> tuple[str, int]:
        return "an ONNX graph", self._about.side

"""Writing ONNX graphs, and running them in ONNX Runtime. Only `tracing` imports torch."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from orthokeep.errors import about, extra
from orthokeep.vision.models.protocols import Predictor

if TYPE_CHECKING:
    from orthokeep.vision.models.onnx.adapters import Exported
    from orthokeep.vision.models.onnx.learnable import Learnable

ONNX = ".onnx"

# ONNX Runtime reads this as it is imported. Without it, its maker gets usage data and a device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def is_one(path: Path) -> bool:
    return path.suffix.lower() == ONNX


def read(path: Path) -> Predictor:
    with extra("onnx"):
        from orthokeep.vision.models.onnx import files, learnable, plain, ultralytics
    with about(path):
        graph = files.read(path)
        written = {one.key: one.value for one in graph.metadata_props}
        if ultralytics.is_theirs(written) and learnable.KEY not in written:
            return ultralytics.UltralyticsExport(graph, written)
        if learnable.KEY in (metadata := files.own_metadata(written)):
            return adapter_of(learnable.Learnable.read(graph, metadata))
        return plain.PlainExport(graph, metadata)


def adapter_of(parts: "Learnable") -> "Exported":
    from orthokeep.vision.models.onnx import adapters, yolo

    if parts.about.letterbox:
        return yolo.ExportedYolo(parts)
    is_a_classifier = parts.metadata.preparation
    return (adapters.ExportedClassifier if is_a_classifier else adapters.ExportedDetector)(parts)

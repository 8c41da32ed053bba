"""Writing ONNX graphs, and running them in ONNX Runtime. Only `tracing` imports torch."""

import os
from pathlib import Path

from orthokeep.errors import about, extra
from orthokeep.vision.models.protocols import Predictor

ONNX = ".onnx"

# ONNX Runtime reads this as it is imported. Without it, its maker gets usage data and a device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def is_one(path: Path) -> bool:
    return path.suffix.lower() == ONNX


def read(path: Path) -> Predictor:
    with extra("onnx"):
        from orthokeep.vision.models.onnx import adapters, files, learnable, plain
    with about(path):
        graph, metadata = files.read(path)
        if learnable.KEY in metadata:
            return adapters.adapter_of(learnable.Learnable.read(graph, metadata))
        return plain.PlainExport(graph, metadata)

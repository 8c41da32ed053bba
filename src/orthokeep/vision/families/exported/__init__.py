"""Our own ONNX exports, run by ONNX Runtime. Nothing here imports torch."""

import os
from pathlib import Path

from orthokeep.errors import about, extra
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.families.traits import ONNX

# ONNX Runtime reads this as it is imported. Without it, its maker gets usage data and a device id.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def is_one(path: Path) -> bool:
    return path.suffix.lower() == ONNX


def read(path: Path) -> BaseAdapter:
    with extra("onnx"):
        from orthokeep.vision.families.exported import adapters, files, learnable, plain
    with about(path):
        graph, metadata = files.read(path)
        if learnable.KEY in metadata:
            return adapters.adapter_of(learnable.Learnable.read(graph, metadata))
        return plain.PlainExport(graph, metadata)

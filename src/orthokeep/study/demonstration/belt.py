"""`demo --serve`: the operator's page on a simulated belt, where cans appear after a while."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from orthokeep import page
from orthokeep.plant.layout import Layout, read_layout
from orthokeep.plant.simulator.camera import frames
from orthokeep.study.demonstration.demo import base_model

_FRAME_SECONDS = 0.33  # so the belt runs three times as fast as the plant's
_CANS = {"at": 30, "rates": {"can": 5.0}}


def serve_the_belt(out: Path, seed: int, **options: Any) -> None:
    """The model in `out` keeps what it has learned there before. `options` are those of `serve`."""
    if not (model := out / "belt.safetensors").exists():
        base_model("cpu").save(model)
    page.serve(model, _paced(_belt(seed)), **options)


def _belt(seed: int) -> Iterator[Image.Image]:
    plant = read_layout().without({"can"}).model_dump()
    plant["nodes"]["feed"]["changes"] = [_CANS]
    return (one.image for one in frames(Layout.model_validate(plant), 2 * seed + 1))


def _paced(images: Iterator[Image.Image]) -> Iterator[Image.Image]:
    due = 0.0
    for image in images:
        time.sleep(max(due - time.monotonic(), 0))
        due = time.monotonic() + _FRAME_SECONDS
        yield image

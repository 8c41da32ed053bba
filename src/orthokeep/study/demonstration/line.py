"""`twin demo`: a camera counts for the twin, cans appear, and it learns them from hand sorts."""

from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import tomlkit

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath, check_writable, write_text
from orthokeep.study.demonstration.demo import base_model
from orthokeep.twin.messages import Status
from orthokeep.twin.run.run import run_twin
from orthokeep.twin.run.summary import FlowError
from orthokeep.vision.models.loading import open_model
from orthokeep.vision.models.saving.storage import file_name

PLANT = Path(__file__).with_name("line.toml")


class LineShown(TypedDict):
    errors: list[FlowError]  # of each material that the camera has learned


def twin_demo(
    out: StrPath = "twin-demo",
    *,
    model: StrPath | None = None,
    seed: int = 0,
    report: Callable[[int, Status], object] | None = None,
) -> LineShown:
    """Run the whole loop on a filmed, simulated line, and write `report.html` to `out`.

    Args:
        model: A detector of the simulator's objects but cans. By default, a tiny one of our own.
        report: Called with the time and each status.
    """
    check_writable((out := Path(out)) / PLANT.name)
    if out.exists() and any(out.iterdir()) and not (out / PLANT.name).exists():
        raise InputError(f"{out}: exists, and is neither empty nor an earlier demo's folder")
    detector = base_model("cpu") if model is None else open_model(model)
    detector.save(out / (name := file_name(detector.adapter, "belt")))
    plant = tomlkit.parse(PLANT.read_text("utf-8"))
    plant["nodes"]["belt"]["camera"]["model"] = name
    write_text(out / PLANT.name, plant.as_string())
    result = run_twin(out / PLANT.name, out, seed=2 * seed + 1, report=report)
    return {"errors": result["flow_errors"]}

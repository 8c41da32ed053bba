"""The mass-flow sensor on a simulated recording, beside the truth."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from orthokeep.study.comparison import runs
from orthokeep.study.comparison.task import Task
from orthokeep.vision.counting.mass_flow import Flow, Material, mass_flow
from orthokeep.vision.data import Sample
from orthokeep.vision.models.outputs import named
from orthokeep.vision.models.protocols import Predictor

_SPREAD = 0.2  # of an object's mass, in the paper's plant
_CALIBRATION_SECONDS = 300


class Weight(TypedDict):
    true: float
    measured: float
    deviation: float


def weigh_minutes(
    adapter: Predictor, task: Task, recording: Path, frames: Sequence[Sample]
) -> list[dict[str, Weight]]:
    """Each material's kilograms in each minute of these consecutive frames.

    The sensor is calibrated as a plant would do it: the frames that were labelled
    are weighed too, which gives the mass that one detection stands for.
    """
    with (recording / "flows.csv").open(newline="", encoding="utf-8") as file:
        rows = {Path(row["image"]).name: row for row in csv.DictReader(file)}

    def true_mass(name: str, samples: Sequence[Sample]) -> float:
        return sum(float(rows[sample.image.name][name]) for sample in samples)

    def sense(samples: Sequence[Sample], materials: dict[str, Material]) -> list[dict[str, Flow]]:
        found = (adapter.confident(one) for one in runs.detections(adapter, samples))
        each = (named(one, adapter.classes) for one in found)
        frames = ([*zip(one.names, one.boxes.tolist(), strict=True)] for one in each)
        return list(mass_flow(frames, samples[0].size[0], materials))

    weighed, materials = (task.stream + task.validation)[:_CALIBRATION_SECONDS], {}
    counts = sense(weighed, dict.fromkeys(adapter.classes, Material(1)))
    for name, scores in runs.validated(adapter, task)["classes"].items():
        mass = true_mass(name, weighed) / max(sum(second[name].rate for second in counts), 1)
        materials[name] = Material(mass, _SPREAD * mass, scores["precision"], scores["recall"])

    flows = sense(frames, materials)
    return [
        {
            name: {
                "true": true_mass(name, frames[minute]),
                "measured": sum(second[name].rate for second in flows[minute]),
                "deviation": sum(second[name].deviation ** 2 for second in flows[minute]) ** 0.5,
            }
            for name in materials
        }
        for minute in (slice(start, start + 60) for start in range(0, len(frames), 60))
    ]

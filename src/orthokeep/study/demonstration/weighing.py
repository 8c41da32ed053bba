"""The mass-flow sensor on a simulated recording, beside the truth."""

import csv
from collections import Counter as Tally
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from orthokeep.study.comparison import runs
from orthokeep.study.comparison.task import Task
from orthokeep.vision.counting.counter import Counter
from orthokeep.vision.data import Sample
from orthokeep.vision.data.pictures import Still
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Predictor

_SPREAD = 0.2  # of an object's mass, in the paper's plant
_CALIBRATION_SECONDS = 300
_LEAST_RECALL = 0.05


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

    def counts(samples: Sequence[Sample]) -> Tally[str]:
        counter = Counter(Model(adapter))
        for second, sample in enumerate(samples):
            counter.see(second, Still(sample.image))
        counter.finish()
        return counter.totals

    weighed = (task.stream + task.validation)[:_CALIBRATION_SECONDS]
    known, scores = counts(weighed), runs.validated(adapter, task)["classes"]

    def weight(name: str, count: int, samples: Sequence[Sample]) -> Weight:
        """It is uncertain by the objects' masses, by false detections and by misses."""
        mass, recall = true_mass(name, weighed) / max(known[name], 1), scores[name]["recall"]
        missed = (count + len(samples)) * (1 - recall) / max(recall, _LEAST_RECALL)
        wrong = count * (1 - scores[name]["precision"]) + missed
        deviation = mass * (count * _SPREAD**2 + wrong * (1 + _SPREAD**2)) ** 0.5
        return {"true": true_mass(name, samples), "measured": count * mass, "deviation": deviation}

    minutes = [frames[start : start + 60] for start in range(0, len(frames), 60)]
    return [
        {name: weight(name, own[name], minute) for name in scores}
        for minute, own in zip(minutes, map(counts, minutes), strict=True)
    ]

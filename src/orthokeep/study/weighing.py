"""The mass-flow sensor on a simulated recording, beside the truth."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

from orthokeep.vision.data import Sample
from orthokeep.vision.detector import Detections, Detector
from orthokeep.vision.flow import Detected, Flow, Material, mass_flow
from orthokeep.vision.scoring import Scores

_SPREAD = 0.2  # of an object's mass, in the paper's plant


class Weight(TypedDict):
    true: float
    measured: float
    deviation: float


class Scale:
    """The true masses of a recording's frames."""

    def __init__(self, recording: Path) -> None:
        with (recording / "flows.csv").open(newline="", encoding="utf-8") as file:
            self.rows = {Path(row["image"]).name: row for row in csv.DictReader(file)}

    def mass(self, name: str, frames: Sequence[Sample]) -> float:
        return sum(float(self.rows[frame.image.name][name]) for frame in frames)

    def materials(self, labelled: Sequence[Sample], validation: Scores) -> dict[str, Material]:
        """What a plant would know: the mean mass in a weighed sample, and the detector's scores."""
        ones = dict.fromkeys(validation["classes"], Material(1))
        labels = [list(zip(frame.names, frame.boxes, strict=True)) for frame in labelled]
        counts = _summed(mass_flow(labels, labelled[0].size[0], ones))
        masses = {name: self.mass(name, labelled) / max(n.rate, 1) for name, n in counts.items()}
        return {
            name: Material(masses[name], _SPREAD * masses[name], s["precision"], s["recall"])
            for name, s in validation["classes"].items()
        }

    def minutes(
        self,
        detector: Detector,
        frames: Sequence[Sample],
        found: Sequence[Detections],
        materials: dict[str, Material],
    ) -> list[dict[str, Weight]]:
        """Each material's kilograms in each minute of these consecutive frames."""
        flows = list(
            mass_flow((_named(detector, one) for one in found), frames[0].size[0], materials)
        )
        return [
            {
                name: {
                    "true": self.mass(name, frames[start : start + 60]),
                    "measured": total.rate,
                    "deviation": total.deviation,
                }
                for name, total in _summed(flows[start : start + 60]).items()
            }
            for start in range(0, len(frames), 60)
        ]


def _named(detector: Detector, found: Detections) -> Detected:
    boxes, classes, _ = (part.tolist() for part in found.above(detector.threshold))
    return [(detector.classes[index], box) for index, box in zip(classes, boxes, strict=True)]


def _summed(seconds: Iterable[dict[str, Flow]]) -> dict[str, Flow]:
    """Over whole seconds, the rates add up to a mass."""
    seconds = list(seconds)
    return {
        name: Flow(
            sum(second[name].rate for second in seconds),
            sum(second[name].deviation ** 2 for second in seconds) ** 0.5,
        )
        for name in seconds[0]
    }

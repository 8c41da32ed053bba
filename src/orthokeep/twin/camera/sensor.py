"""A camera as a sensor: frames in, mass flows out."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from orthokeep.twin.camera.detector import BeltDetector
from orthokeep.twin.camera.state import CameraSensorState, Span
from orthokeep.twin.materials import Catalogue, properties_of

_CATALOGUE_OBJECTS = 10  # as how many weighed objects a material's declared mass counts


class CameraSensor:
    """It counts each material's objects, and multiplies by the mass of one detection."""

    def __init__(
        self, state: CameraSensorState, detector: BeltDetector, declared: Catalogue
    ) -> None:
        self._state, self.detector, self._declared = state, detector, declared

    @property
    def file(self) -> str:
        """The name of the detector's file."""
        return self._state.model

    def use(self, detector: BeltDetector, file: str) -> None:
        """Change to another detector, for which the masses must be calibrated again."""
        self.detector, self._state.model, self._state.weighed = detector, file, {}

    def read(self, second: int, frame: Path) -> Mapping[float, dict[str, float]]:
        """The flows of the second before, whose objects at the edge are now whole."""
        seen = self._state.seen | {second: list(self.detector.detect(frame))}
        self._state.seen = seen = {at: one for at, one in seen.items() if abs(at - second) <= 2}
        if second - 1 not in seen:
            return {}
        around = [seen.get(at, []) for at in range(second - 2, second + 1)]
        counts = self.detector.count(around, frame)[1]
        return {second - 1: {name: count * self.mass(name) for name, count in counts.items()}}

    def mass(self, name: str) -> float:
        """The kilograms that one detection stands for."""
        given = properties_of(name, self._declared).mass
        weight = _CATALOGUE_OBJECTS if name in self._declared else 1
        kilograms, count = self._state.weighed.get(name, (0, 0))
        return max(kilograms + weight * given, 0) / (count + weight)

    def calibrate(self, span: Span, frames: Sequence[Path]) -> None:
        """Correct the mass of one detection, from the frames of a span that was weighed."""
        if not frames:
            return
        seconds = self.detector.count([*map(self.detector.detect, frames)], frames[0])
        filmed, weighed = len(frames) / (span.end - span.start), self._state.weighed
        for name in span.masses.keys() & seconds[0].keys():
            (mass, deviation), count = span.masses[name], sum(one[name] for one in seconds)
            weight = (count + 1) / (count + 1 + (deviation / self.mass(name)) ** 2)
            kilograms, objects = weighed.get(name, (0, 0))
            weighed[name] = kilograms + weight * filmed * mass, objects + weight * count

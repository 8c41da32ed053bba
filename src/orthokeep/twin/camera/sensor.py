"""A camera as a sensor: frames in, mass flows out."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from orthokeep.twin.camera.detector import BeltDetector
from orthokeep.twin.camera.state import CameraSensorState, Span
from orthokeep.twin.materials import Catalogue, properties_of

_CATALOGUE_OBJECTS = 10  # as how many weighed objects a material's declared mass counts
_LONGEST_PAUSE = 2.5  # seconds between two frames, beyond which there is a gap
_FADING = 1 - 1 / 600  # in a second


class CameraSensor:
    """It counts each material's objects, and multiplies by the mass of one.

    A class stands for the material that `classes` gives it, or else for a `known` one of its own
    name. Any other class is ignored.
    """

    def __init__(
        self,
        state: CameraSensorState,
        detector: BeltDetector,
        declared: Catalogue,
        classes: Mapping[str, str],
        known: Callable[[], Collection[str]],
    ) -> None:
        self._state, self.detector, self._declared = state, detector, declared
        self._classes, self._known, self._counter = classes, known, detector.counter()
        self._counts, self._last = Counter[str](), -float("inf")  # of the second of the last frame

    @property
    def file(self) -> str:
        """The name of the detector's file."""
        return self._state.model

    def materials(self, detector: BeltDetector | None = None) -> dict[str, str]:
        """By class."""
        own = {name: name for name in self._known()} | dict(self._classes)
        return {name: own[name] for name in (detector or self.detector).classes if name in own}

    def use(self, detector: BeltDetector, file: str) -> None:
        """Change to another detector, for which the masses must be calibrated again."""
        self.detector, self._state.model, self._state.weighed = detector, file, {}
        self._counter.model = detector.model

    def read(self, time: float, frame: bytes) -> Mapping[float, dict[str, float]]:
        """The flows of the seconds that this frame ends. An object passes when it is last seen."""
        if time <= (last := self._last):
            return {}
        names, materials = self._counter.see(time, self.detector.picture(frame)), self.materials()
        counts, self._last = self._counts + Counter(names), time
        if time - last > _LONGEST_PAUSE:
            self._counts = Counter()
            return {}
        seconds, flows = range(int(last), int(time)), dict.fromkeys(materials.values(), 0.0)
        self._counts = Counter() if seconds else counts
        for name in counts.keys() & materials.keys():
            flows[materials[name]] += (
                counts[name] * self.mass(materials[name]) / max(len(seconds), 1)
            )
        if seconds:
            found, turnover = Counter(self.detector.found_by(self._counter)), self._state.turnover
            for material in flows:
                passed, shown = (_FADING * one for one in turnover.get(material, (0, 0)))
                own = [name for name in materials if materials[name] == material]
                turnover[material] = (
                    passed + sum(counts[name] for name in own),
                    shown + sum(found[name] for name in own) * len(seconds),
                )
        return dict.fromkeys(seconds, flows)

    def mass(self, material: str) -> float:
        """The kilograms that one counted object stands for."""
        given = properties_of(material, self._declared).mass
        weight = _CATALOGUE_OBJECTS if material in self._declared else 1
        kilograms, found = self._state.weighed.get(material, (0, 0))
        return max(kilograms + weight * given, 0) / (found * self._turnover(material) + weight)

    def coarseness(self) -> dict[str, float]:
        """For each material, how many objects besides itself a counted one stands for."""
        return {
            name: max(self.mass(name) / properties_of(name, self._declared).mass - 1, 0)
            for name in self.materials().values()
        }

    def calibrate(self, span: Span, frames: Sequence[Path]) -> None:
        """Correct that mass, from a frame of each second of a span that was weighed."""
        materials, weighed = self.materials(), self._state.weighed
        found = Counter(materials.get(name) for one in frames for name in self.detector.names(one))
        filmed = len(frames) / (span.end - span.start)
        for name in span.masses.keys() & materials.values() if frames else ():
            (mass, deviation), count = span.masses[name], found[name] * self._turnover(name)
            weight = (count + 1) / (count + 1 + (deviation / self.mass(name)) ** 2)
            kilograms, objects = weighed.get(name, (0, 0))
            weighed[name] = kilograms + weight * filmed * mass, objects + weight * found[name]

    def _turnover(self, material: str) -> float:
        """The objects counted for each one in those frames, which are too few to count in.

        A class that the model is unsure of is outvoted more often. At first it is taken as usual.
        """
        passed, shown = map(sum, zip((1, 1), *self._state.turnover.values(), strict=True))
        own = self._state.turnover.get(material, (0, 0))
        return (own[0] + _CATALOGUE_OBJECTS * passed / shown) / (own[1] + _CATALOGUE_OBJECTS)

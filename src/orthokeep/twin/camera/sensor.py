"""A camera with its own detector: frames in, mass flows out."""

import math
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from orthokeep.errors import InputError
from orthokeep.io.files import replacing
from orthokeep.plant.layout import Camera
from orthokeep.twin.camera.detector import BeltDetector
from orthokeep.twin.camera.learning import Tutor
from orthokeep.twin.messages import Event
from orthokeep.twin.state import Sight

if TYPE_CHECKING:
    from orthokeep.twin.node import Node

_CATALOGUE_OBJECTS = 10  # as how many weighed objects a material's given mass counts


class Eye:
    def __init__(self, node: "Node", camera: Camera) -> None:
        assert camera.model
        self.node, self.camera, self.folder = node, camera, node.folder / "frames"
        self.first = node.layout.path.parent / camera.model
        if not node.state.sight:
            shutil.rmtree(self.folder, ignore_errors=True)  # they are another run's
            node.state.sight = Sight(model=self.first.name, base=self.first.name)
        self.sight = node.state.sight
        self.model = self.load(self.sight.model)
        if strange := self.model.classes_beyond(node.state.materials, self._key):
            node.hear_of(strange)
        self.tutor = Tutor(self)

    def load(self, name: str) -> BeltDetector:
        try:
            return BeltDetector.load(self.first.with_name(name), learns=self.camera.learn)
        except InputError as error:
            raise InputError(f"{self._key}: {error}") from error

    def look(self, time: float, image: bytes) -> dict[float, dict[str, float]]:
        """The flows of the second before, whose objects at the edge are now whole."""
        second, seen = _second(time), self.sight.seen
        with replacing(self._path(second)) as temporary:
            temporary.write_bytes(image)
        try:
            seen[second] = list(self.model.detect(self._path(second)))
        except InputError:
            self._path(second).unlink()
            text = f"{self.node.name}.camera: the frame at {second} s is not an image"
            self.node.events.append(Event(kind="refused", text=text))
            return {}
        self.sight.seen = seen = {at: one for at, one in seen.items() if abs(at - second) <= 2}
        around = [seen.get(at, []) for at in range(second - 2, second + 1)]
        counts = self.model.count(around, self._path(second))[1]
        self._forget_frames(second)
        if second - 1 not in seen:
            return {}
        return {second - 1: {name: count * self.mass(name) for name, count in counts.items()}}

    def frames(self, start: float, end: float) -> list[Path]:
        """Those in the buffer."""
        paths = map(self._path, range(_second(start), _second(end)))
        return [path for path in paths if path.exists()]

    def mass(self, name: str) -> float:
        """The kilograms that one detection stands for."""
        given = self.node.properties(name).mass
        weight = _CATALOGUE_OBJECTS if name in self.node.catalogue else 1
        kilograms, count = self.sight.weighed.get(name, (0, 0))
        return max(kilograms + weight * given, 0) / (count + weight)

    def _forget_frames(self, now: int) -> None:
        if not self.camera.learn:
            return self._path(now).unlink()
        for path in self.folder.glob("*.jpg") if now % 10 == 0 else ():
            second = int(path.stem) if path.stem.isdigit() else -1
            needed = any(span.start - 1 <= second <= span.end for span in self.sight.spans)
            if abs(now - second) >= self.camera.buffer and not needed:
                path.unlink()

    def _path(self, second: int) -> Path:
        return self.folder / f"{second}.jpg"

    @property
    def _key(self) -> str:
        return f"{self.node.layout.path}: nodes.{self.node.name}.camera.model"


def _second(time: float) -> int:
    return math.floor(time + 0.5)  # `round` would put 1.5 and 2.5 in one second

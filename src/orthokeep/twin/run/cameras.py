"""The frames of a plant's cameras, as readings: of streams as they come, or of recorded videos."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path
from threading import Event, Thread

from orthokeep.errors import InputError, about, warn
from orthokeep.plant.description import Camera, Conveyor, Description
from orthokeep.twin.messages import Reading
from orthokeep.twin.run.clock import Clock
from orthokeep.twin.signals.base import drained
from orthokeep.vision.counting.motion import needed
from orthokeep.vision.data.live_names import is_live
from orthokeep.vision.data.pictures import Picture
from orthokeep.vision.data.sources import film_of

_LONGEST_SIDE = 1280
_MOST_WAITING = 600  # frames, as during a lesson


def filming(plant: Description) -> dict[str, Camera]:
    """The cameras that have a model, by their node. Each must have a source."""
    cameras = {
        name: node.camera
        for name, node in plant.nodes.items()
        if isinstance(node, Conveyor) and node.camera and node.camera.model
    }
    if blind := [name for name, camera in cameras.items() if camera.source is None]:
        raise InputError(f"{_key(plant, blind[0])}: is missing, so its model would get no frames")
    return cameras


class Streams:
    """Each has given a frame by the time that this is made."""

    def __init__(self, plant: Description) -> None:
        self._readings, self._closed = deque[Reading](maxlen=_MOST_WAITING), Event()
        try:
            for name, camera in filming(plant).items():
                with about(_key(plant, name)):
                    self._start(name, str(camera.source))
        except BaseException:
            self.close()
            raise

    def collect(self) -> list[Reading]:
        return drained(self._readings)

    def close(self) -> None:
        self._closed.set()

    def _start(self, node: str, source: str) -> None:
        if not is_live(source):
            raise InputError("`twin live` needs a camera's number or a stream's URL, not a file")
        next(film := film_of(source, self._closed), None)
        Thread(target=self._read, args=(node, film, time.time()), daemon=True).start()

    def _read(self, node: str, film: Iterable[tuple[float, Picture | None]], start: float) -> None:
        try:
            for reading in _readings(node, film, start):
                self._readings.append(reading)
        except InputError as error:
            warn(str(error))


class Videos:
    """A video begins with the readings, unless its camera has a `start`."""

    def __init__(self, plant: Description, clock: Clock, first: float) -> None:
        self._films: dict[str, Iterator[Reading]] = {}
        self._next: dict[str, Reading | None] = {}
        for name, camera in filming(plant).items():
            with about(_key(plant, name)):
                if is_live(camera.source):
                    raise InputError("`twin run` needs a recorded video, not a camera or a stream")
                path, start = plant.path.parent / Path(str(camera.source)), first
                if camera.start is not None:
                    start = clock.seconds_at(camera.start)
                self._films[name] = _readings(name, film_of(path, None, quiet=True), start)
                self._next[name] = next(self._films[name], None)
                if not self._next[name]:
                    raise InputError(f"{path}: ends before the readings begin")

    def until(self, time: float) -> Iterator[Reading]:
        for name, film in self._films.items():
            while (reading := self._next[name]) and reading.time < time:
                self._next[name] = next(film, None)
                yield reading


def _readings(
    node: str, film: Iterable[tuple[float, Picture | None]], start: float
) -> Iterator[Reading]:
    """Only of the frames that counting needs."""
    shown = ((start + at, picture) for at, picture in film if picture and start + at >= 0)
    for at, picture in needed(shown):
        image = picture.image
        image = image.reduce(-(-max(image.size) // _LONGEST_SIDE))
        image.save(jpeg := BytesIO(), "JPEG", quality=90)
        yield Reading(node=node, time=at, frame=jpeg.getvalue())


def _key(plant: Description, node: str) -> str:
    return f"{plant.path}: nodes.{node}.camera.source"

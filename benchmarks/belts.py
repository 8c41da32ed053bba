"""Videos of belts whose objects are known: strips of still frames that slide past a window."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from orthokeep.vision.data import video

# Seconds, and the speed in frames' lengths a second. Each is repeated until the strip has passed.
DRIVES = {
    "steady": [(1, 0.6)],
    "changing": [(2, 0.3), (2, 1.0), (1, 0.5), (1.5, 1.3)],
    "stopping": [(2.5, 0.7), (2, 0), (1.5, 0.7), (1, -0.6), (0.5, 0)],
}
_NOISE, _RAMP = 2, 0.4  # of 255, and the seconds in which the speed changes


class Film(NamedTuple):
    direction: str  # left, right, up or down
    fps: int
    drive: str

    @property
    def axis(self) -> int:
        """Of an array."""
        return int(self.direction in ("left", "right"))


def places(film: Film, length: float) -> Iterator[float]:
    place, speed, time, plan = 0.0, 0.0, 0.0, DRIVES[film.drive]
    ends = np.cumsum([seconds for seconds, _ in plan])
    while place < length:
        yield max(place, 0)
        for _ in range(300 // film.fps):
            wanted = plan[np.searchsorted(ends, time % ends[-1])][1]
            speed += np.clip(wanted - speed, -1 / 300 / _RAMP, 1 / 300 / _RAMP)
            place, time = place + speed / 300, time + 1 / 300
    yield length


def write(path: Path, scenes: Sequence[np.ndarray], film: Film) -> Path:
    """The belt is empty before them and after them."""
    side, rng = scenes[0].shape[film.axis], np.random.default_rng(0)
    empty = np.full_like(scenes[0], np.median(scenes[0], (0, 1)))
    strip = np.concatenate([empty, *scenes, empty], film.axis)
    grain = rng.normal(0, _NOISE, (4, *empty.shape)).round().astype(np.int16)
    with video.writing(path) as add:
        for number, place in enumerate(places(film, len(scenes) + 1)):
            place = place if film.direction in ("left", "up") else len(scenes) + 1 - place
            window = strip.take(np.arange(side) + round(place * side), film.axis)
            pixels = (window + grain[rng.integers(4)]).clip(0, 255).astype(np.uint8)
            add(number / film.fps, Image.fromarray(pixels))
    return path

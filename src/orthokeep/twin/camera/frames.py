"""The frames that wait on disk for a measurement of what they show."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from orthokeep.io.files import replacing
from orthokeep.twin.camera.state import Span


def second_of(time: float) -> int:
    return math.floor(time + 0.5)  # `round` would put 1.5 and 2.5 in one second


class FrameBuffer:
    """It has a file for each of the last so many `seconds`, which may be none."""

    def __init__(self, folder: Path, seconds: int) -> None:
        self.folder, self._seconds = folder, seconds

    def add(self, second: int, image: bytes) -> None:
        if self._seconds:
            with replacing(self._path(second)) as temporary:
                temporary.write_bytes(image)

    def between(self, start: float, end: float) -> list[Path]:
        paths = map(self._path, range(second_of(start), second_of(end)))
        return [path for path in paths if path.exists()]

    def trim(self, now: int, needed: Sequence[Span]) -> None:
        """After the frame of `now`, remove those that are too old and lie in no `needed` span."""
        for path in self.folder.glob("*.jpg") if now % 10 == 0 else ():
            second = int(path.stem) if path.stem.isdigit() else -1
            kept = any(span.start - 1 <= second <= span.end for span in needed)
            if abs(now - second) >= self._seconds and not kept:
                path.unlink()

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, second: int) -> Path:
        return self.folder / f"{second}.jpg"

"""The recent frames, which are kept in RAM to spare a device's flash memory."""

from collections.abc import Iterable
from hashlib import sha256
from io import BytesIO
from typing import NamedTuple

from PIL import Image

from orthokeep.vision.data.scaling import Size

MOST_FRAMES = 1000
_LONGEST_SIDE = 1600


class KeptFrame(NamedTuple):
    id: str  # a digest, so that a frame which comes again is the same frame
    name: str
    size: Size
    jpeg: bytes

    @classmethod
    def of(cls, name: str, image: Image.Image) -> "KeptFrame":
        image = image.copy()
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        image.save(file := BytesIO(), "JPEG", quality=90)
        return cls(sha256(file.getvalue()).hexdigest()[:16], name, image.size, file.getvalue())

    def image(self) -> Image.Image:
        return Image.open(BytesIO(self.jpeg)).convert("RGB")


def newest(frames: Iterable[KeptFrame], most_bytes: float) -> dict[str, KeptFrame]:
    """As many of the last as fit, but at least one. They are by id, and stay in their order."""
    kept: dict[str, KeptFrame] = {}
    for frame in reversed([*frames]):
        if frame.id not in kept:
            most_bytes -= len(frame.jpeg)
            if kept and (most_bytes < 0 or len(kept) == MOST_FRAMES):
                break
            kept[frame.id] = frame
    return dict(reversed(kept.items()))

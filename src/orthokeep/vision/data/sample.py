"""A labelled image, and the checks that every label format shares."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from orthokeep.errors import InputError, printable
from orthokeep.vision.data.images import image_size

Box = tuple[float, float, float, float]

NO_BOX = (0.0, 0.0, 0.0, 0.0)  # which is counted as one with no area

LARGEST_FRACTION = 1.5  # of a side, since a box may hang over the edge

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))


@dataclass(frozen=True)
class Sample:
    """Boxes are x0, y0, x1, y1 in the pixels of the upright image."""

    image: Path
    size: tuple[int, int]
    names: tuple[str, ...]
    boxes: tuple[Box, ...]
    skipped: int = 0  # boxes with no area inside the image
    repeated: int = field(default=0, repr=False)  # boxes that were given more than once
    # Regions that may hold unlabelled objects of a class. There, its detections are neither right
    # nor wrong, and a lesson learns nothing.
    crowds: tuple[tuple[str, Box], ...] = field(default=(), repr=False)
    label: Path | None = field(default=None, compare=False, repr=False)  # the file of its labels
    refuted: tuple[Box, ...] = field(
        default=(), repr=False
    )  # detections that are known to be false

    def only(self, classes: Collection[str]) -> "Sample":
        """With the labels of these classes alone."""
        kept = [index for index, name in enumerate(self.names) if name in classes]
        names, boxes = tuple(self.names[n] for n in kept), tuple(self.boxes[n] for n in kept)
        return replace(self, names=names, boxes=boxes)


class Label(NamedTuple):
    name: str
    box: Sequence[float]
    place: str  # its file and line, for messages


def around(points: Sequence[Sequence[float]]) -> Box:
    if not points:
        return NO_BOX
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def upright(box: Sequence[float], degrees: float) -> Sequence[float]:
    """The box around one that CVAT stores as unturned, with its angle."""
    if not degrees:
        return box
    x0, y0, x1, y1 = box
    angle = math.radians(degrees % 360)
    cos, sin, width, height = abs(math.cos(angle)), abs(math.sin(angle)), x1 - x0, y1 - y0
    x, y = (x0 + x1) / 2, (y0 + y1) / 2
    a, b = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - a, y - b, x + a, y + b


def class_name(written: str) -> str:
    """With plain spaces and nothing invisible, so that names which look alike are alike."""
    visible = unicodedata.normalize("NFC", written).translate(_INVISIBLE)
    return printable(re.sub(r"\r\n|\s", " ", visible).strip())


def spelling(name: str) -> str:
    """What stays of a name whatever its letter case and its spaces."""
    return " ".join(class_name(name).casefold().split())


def unescaped(name: str) -> str:
    """A file's name, which an export may have percent-encoded, or a Mac decomposed."""
    return unicodedata.normalize("NFC", unquote(name))


def labelled(
    image: Path,
    objects: Iterable[Label],
    source: Path | None,
    declared: tuple[float, float] | None = None,
    *,
    unit: float | None = None,
) -> Sample:
    """Check the `objects` that the file `source` gives for `image`, and clip them to it.

    Their corners are in pixels, unless a `unit` says what stands for a whole side of the image.
    """
    width, height = size = image_size(image)
    if declared and all(declared) and declared != size:
        raise InputError(
            f"{source}: labels a {declared[0]:g}×{declared[1]:g} image, but {image.name} is "
            f"{width}×{height}; was it resized or rotated after labelling?"
        )
    if unit:
        scales = [side / unit for side in size * 2]
        objects = [
            o._replace(box=[a * b for a, b in zip(o.box, scales, strict=True)]) for o in objects
        ]
    else:
        _check_for_fractions(objects := list(objects), image)
    names, boxes, skipped = [], [], 0
    for name, (x0, y0, x1, y1), place in objects:
        if not (name := class_name(name)):
            raise InputError(f"{place}: an object in {image.name} has no class name")
        if not all(map(math.isfinite, (x0, y0, x1, y1))) or x1 < x0 or y1 < y0:
            raise InputError(
                f"{place}: {name} in {image.name} has the impossible corners "
                f"({x0:g}, {y0:g}) and ({x1:g}, {y1:g})"
            )
        x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
        if x0 < x1 and y0 < y1:
            names.append(name)
            boxes.append((x0, y0, x1, y1))
        else:
            skipped += 1
    return Sample(image, size, tuple(names), tuple(boxes), skipped, label=source)


def _check_for_fractions(objects: Sequence[Label], image: Path) -> None:
    values = [value for one in objects for value in one.box]
    if any(0 < value < 1 for value in values) and max(values) < LARGEST_FRACTION:
        raise InputError(
            f"{objects[0].place}: the boxes of {image.name} are fractions of the image, not pixels"
        )

"""A labelled image, and the checks that every label format shares."""

import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from orthokeep.errors import InputError
from orthokeep.vision.data.images import files_in, image_size

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Sample:
    """Boxes are x0, y0, x1, y1 in the pixels of the upright image."""

    image: Path
    size: tuple[int, int]
    names: tuple[str, ...]
    boxes: tuple[Box, ...]
    skipped: int = 0  # boxes with no area inside the image


# What a format finds in a folder: for each split's name, a function that reads it.
Splits = dict[str, Callable[[], list[Sample]]]
WHOLE = "all"  # the name of the only split of a data set that has none


class Label(NamedTuple):
    name: str
    box: Sequence[float]
    place: str  # its file and line, for messages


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


def spelling(name: str) -> str:
    """What stays of a name whatever its letter case, and however its accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Finds the images that a label file names: in the likely `folders`, or anywhere in `root`."""

    def __init__(self, root: Path, folders: Sequence[Path]) -> None:
        self.root, self.folders = root, folders

    def image(self, file_name: str, source: object) -> Path:
        written = PureWindowsPath(file_name)  # splits at either kind of slash
        for name in (written.as_posix(), written.name):
            for folder in self.folders:
                if os.path.isfile(folder / name):  # noqa: PTH113  (false for any impossible name)
                    return folder / name
        if len(found := self._by_name.get(spelling(written.name), [])) != 1:
            cause = "is in several folders" if found else "is missing"
            raise InputError(f"{source}: its image {file_name} {cause}")
        return found[0]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        images = defaultdict(list)
        for image in files_in(self.root, deep=True):
            for name in (image.name, image.stem):  # CVAT names a video's frames with no suffix
                images[spelling(name)].append(image)
        return images


def labelled(
    image: Path,
    objects: Iterable[Label],
    source: object,
    declared: tuple[float, float] | None = None,
) -> Sample:
    """Check the `objects` that the file `source` gives for `image`, and clip them to it."""
    width, height = size = image_size(image)
    if declared and all(declared) and declared != size:
        raise InputError(
            f"{source}: labels a {declared[0]:g}×{declared[1]:g} image, but {image.name} is "
            f"{width}×{height}; was it resized or rotated after labelling?"
        )
    names, boxes, skipped = [], [], 0
    for name, (x0, y0, x1, y1), place in objects:
        if not name.strip():
            raise InputError(f"{place}: an object in {image.name} has no class name")
        if not all(map(math.isfinite, (x0, y0, x1, y1))) or x1 < x0 or y1 < y0:
            raise InputError(
                f"{place}: {name} in {image.name} has the impossible corners "
                f"({x0:g}, {y0:g}) and ({x1:g}, {y1:g})"
            )
        x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
        if x0 < x1 and y0 < y1:
            names.append(name.strip())
            boxes.append((x0, y0, x1, y1))
        else:
            skipped += 1
    return Sample(image, size, tuple(names), tuple(boxes), skipped)

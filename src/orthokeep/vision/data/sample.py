"""A labelled image, and the checks that every label format shares."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from orthokeep.errors import InputError
from orthokeep.vision.images import image_size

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


def labelled(
    image: Path,
    objects: Iterable[tuple[str, Sequence[float]]],
    source: Path,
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
    for name, (x0, y0, x1, y1) in objects:
        if not name.strip():
            raise InputError(f"{source}: an object in {image.name} has no class name")
        if not all(map(math.isfinite, (x0, y0, x1, y1))) or x1 < x0 or y1 < y0:
            raise InputError(
                f"{source}: {name} in {image.name} has the impossible corners "
                f"({x0:g}, {y0:g}) and ({x1:g}, {y1:g})"
            )
        x0, y0, x1, y1 = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
        if x0 < x1 and y0 < y1:
            names.append(name.strip())
            boxes.append((x0, y0, x1, y1))
        else:
            skipped += 1
    return Sample(image, size, tuple(names), tuple(boxes), skipped)

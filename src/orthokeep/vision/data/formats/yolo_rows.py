"""The rows of a YOLO label file: a class's number, and then a box or a polygon in fractions.

A detector's own output has a confidence at the end of each row, and a tracker's a track's number.
"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from orthokeep.errors import InputError
from orthokeep.io.files import read_data
from orthokeep.vision.data.sample import LARGEST_FRACTION, Box, Label, around


def objects_in(label: Path, names: Mapping[int, str]) -> list[Label]:
    """In fractions of the image."""
    rows = {n: _words(line) for n, line in enumerate(read_data(label).splitlines(), 1)}
    rows = {number: words for number, words in rows.items() if words}
    tracked, objects = _tracked([*rows.values()]), []
    for number, words in rows.items():
        try:
            if len(words) == 1 and "," in words[0]:
                raise ValueError("its commas may part the numbers or mark decimals; use points")
            if tracked is None:
                raise ValueError(
                    "it may be a triangle, or a box with a confidence and the track number 1; "
                    "write 1.0 for a triangle, or remove the last two columns"
                )
            name, box = parse_row(words[:-1] if tracked else words, names)
        except ValueError as error:
            raise InputError(f"{label}: line {number}: {error}") from error
        objects.append(Label(name, box, f"{label}: line {number}"))
    return objects


def _words(line: str) -> list[str]:
    """A comma marks decimals if something else parts the numbers, and no point does."""
    line = line.strip()
    if "." not in line and re.search(r"\d[\s;]+[-\d]", line):
        line = line.replace(",", ".")
    elif "." not in line and line.count(",") > 4:
        return [line]
    return [*filter(None, re.split(r"[\s,;]+", line))]


def _tracked(rows: list[list[str]]) -> bool | None:
    """Whether the rows end in a track's number. None if that cannot be told."""
    if not all(len(words) > 5 and words[-1].isdecimal() for words in rows):
        return False
    numbers = {int(words[-1]) for words in rows}
    if max(numbers, default=0) > 1:
        return True
    return None if numbers == {1} and all(len(words) == 7 for words in rows) else False


def parse_row(words: Sequence[str | float], names: Mapping[int, str]) -> tuple[str, Box]:
    index, *values = map(float, words)
    if index not in names:
        raise ValueError(f"class {index:g} is not among the {len(names)} class names")
    if not all(map(math.isfinite, values)):
        raise ValueError("a coordinate is not a number")
    if any(abs(value) > LARGEST_FRACTION for value in values):
        raise ValueError("coordinates must be fractions of the image, not pixels")
    if len(values) < 4:
        raise ValueError(f"{len(values)} coordinates are neither a box nor a polygon")
    if len(values) <= 5:
        x, y, width, height = values[:4]
        return names[int(index)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return names[int(index)], around([*zip(values[::2], values[1::2], strict=False)])

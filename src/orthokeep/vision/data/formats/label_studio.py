"""Label Studio's own JSON, in full or as JSON-MIN. Its coordinates are percentages."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote

from pydantic import BaseModel, FiniteFloat, PositiveFloat, TypeAdapter

from orthokeep.errors import InputError, listing, validating, warn
from orthokeep.io.files import read_data
from orthokeep.vision.data.formats.lookup import Listed
from orthokeep.vision.data.images import SUFFIXES
from orthokeep.vision.data.sample import Label, around

_UPLOAD = re.compile(
    r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)"
)  # which it puts before an uploaded file's name


class _Region(BaseModel, extra="allow"):
    """A rectangle that turns about its first corner, an ellipse about its middle, or a polygon."""

    original_width: PositiveFloat = 1
    original_height: PositiveFloat = 1
    x: FiniteFloat = 0
    y: FiniteFloat = 0
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None
    radiusX: FiniteFloat | None = None
    radiusY: FiniteFloat | None = None
    rotation: FiniteFloat = 0
    points: list[tuple[FiniteFloat, FiniteFloat]] = []

    def names(self) -> list[str]:
        given = (one for key, one in (self.model_extra or {}).items() if key.endswith("labels"))
        return [str(name) for one in given if isinstance(one, list) for name in one]

    def box(self) -> Sequence[float] | None:
        aspect, angle = self.original_width / self.original_height, math.radians(self.rotation)
        cos, sin = math.cos(angle), math.sin(angle)

        def turned(x: float, y: float) -> tuple[float, float]:
            return x * cos - y * sin / aspect, x * sin * aspect + y * cos

        if self.width is not None and self.height is not None:
            offsets = [turned(x, y) for x in (0, self.width) for y in (0, self.height)]
        elif self.radiusX is not None and self.radiusY is not None:
            x, y = map(math.hypot, turned(self.radiusX, 0), turned(0, self.radiusY))
            offsets = [(-x, -y), (x, y)]
        else:
            return around(self.points) if self.points else None
        return around([(self.x + x, self.y + y) for x, y in offsets])


class _Result(BaseModel):
    id: str | int | None = None
    original_width: float | None = None
    original_height: float | None = None
    value: dict[str, Any] = {}


class _Annotation(BaseModel):
    result: list[_Result] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    updated_at: str | None = ""


class _Task(BaseModel, extra="allow"):
    data: dict[str, Any] | None = None  # JSON-MIN has the image and the regions in the task itself
    annotations: list[_Annotation] = []


def parse(path: Path) -> list[Listed]:
    """A task that nobody has labelled is left out. Of several people's labels, the latest count."""
    images, skipped, text = dict[str, Listed](), Counter[str](), read_data(path)
    with validating(path):
        text = text if text.lstrip().startswith("[") else f"[{text}]"  # a storage has one in a file
        for index, task in enumerate(TypeAdapter(list[_Task]).validate_json(text)):
            if (regions := _regions(task, skipped)) is not None:
                names = _names(task.data or task.model_extra or {}, f"{path}: task {index}")
                skipped["earlier labels of an image"] += names[0] in images
                images[names[0]] = _listed(names, regions, f"{path}: task {index}", skipped)
    if not any(image.objects for image in images.values()):
        raise InputError(
            f"{path}: has no rectangle, polygon or ellipse with a label. For brush masks, use the "
            "export as COCO, and for a classifier, a folder for each class"
        )
    if +skipped:
        warn(f"{path}: skipped {listing(f'{what}: {n}' for what, n in (+skipped).items())}")
    return [*images.values()]


def _regions(task: _Task, skipped: Counter[str]) -> list[_Region] | None:
    if task.data is None:
        own = task.model_extra or {}
        lists = (one for one in own.values() if isinstance(one, list))
        regions = [_Region(**one) for items in lists for one in items if isinstance(one, dict)]
        return regions if regions or own.get("annotation_id") else None
    if not (done := [one for one in task.annotations if not one.was_cancelled]):
        return None
    skipped["earlier labels of an image"] += len(done) - 1
    latest = max(done[::-1], key=lambda one: (bool(one.ground_truth), one.updated_at or ""))
    parts: dict[object, dict[str, Any]] = {}  # A shape and its labels may be two results of one id.
    for index, result in enumerate(latest.result):
        size = result.model_dump(exclude={"id", "value"}, exclude_none=True)
        parts.setdefault(result.id or index, {}).update(result.value | size)
    return [_Region(**one) for one in parts.values()]


def _listed(names: list[str], regions: list[_Region], place: str, skipped: Counter[str]) -> Listed:
    image = Listed(names, unit=100)
    for region in regions:
        if (box := region.box()) and region.names():
            image.objects += [Label(name, box, place) for name in region.names()]
            known = "original_width" in region.model_fields_set
            image.size = (region.original_width, region.original_height) if known else None
        else:
            skipped["regions with no outline or no label"] += 1
    return image


def _names(data: dict[str, Any], place: str) -> list[str]:
    for url in _texts(data):
        address, _, query = url.partition("?")
        name = parse_qs(query).get("d", [unquote(address)])[0]  # a local file is in the query
        if Path(name).suffix.lower() in SUFFIXES:
            name = f"/{name.lstrip('/')}"
            return [name, _UPLOAD.sub("", name)]
    raise InputError(f"{place}: names no image")


def _texts(data: dict[str, Any]) -> Iterator[str]:
    yield from (one for one in (data.get("image"), *data.values()) if isinstance(one, str))

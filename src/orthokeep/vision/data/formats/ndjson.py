"""Ultralytics' NDJSON: a line for the data set, and one for each image, with its split."""

from pathlib import Path

from pydantic import BaseModel

from orthokeep.errors import InputError, validating
from orthokeep.io.files import read_data
from orthokeep.vision.data.formats.lookup import Listed
from orthokeep.vision.data.formats.yolo_rows import parse_row
from orthokeep.vision.data.sample import Label

_TASKS = ("detect", "segment", "obb")


class _DataSet(BaseModel):
    task: str = "detect"
    class_names: dict[int, str]


class _Image(BaseModel):
    file: str
    split: str = "train"
    annotations: dict[str, list[list[float]]] | None = None  # rows as in a YOLO label file


def parse(path: Path) -> list[Listed]:
    """The images must be at hand: their URLs are not fetched."""
    lines = enumerate(read_data(path).split("\n"), 1)
    (place, first), *others = ((f"{path}: line {n}", line) for n, line in lines if line.strip())
    with validating(place):
        about = _DataSet.model_validate_json(first)
    if about.task not in _TASKS:
        raise InputError(f"{path}: is for the task {about.task}; export boxes or polygons")
    return [_listed(line, place, about.class_names) for place, line in others]


def _listed(line: str, place: str, names: dict[int, str]) -> Listed:
    with validating(place):
        image = _Image.model_validate_json(line)
    rows = next(filter(None, (image.annotations or {}).values()), [])
    try:
        objects = [Label(*parse_row(row, names), place) for row in rows]
    except ValueError as error:
        raise InputError(f"{place}: {error}") from error
    files = [f"{image.split}/{image.file}", f"{image.split}/images/{image.file}", image.file]
    return Listed(files, objects=objects, unit=1, split=image.split)

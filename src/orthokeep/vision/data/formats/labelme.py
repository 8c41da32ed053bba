"""LabelMe, and X-AnyLabeling: a JSON file for each image."""

import math
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from orthokeep.errors import validating
from orthokeep.io.files import read_data
from orthokeep.vision.data.directories import files_in
from orthokeep.vision.data.formats import kinds, per_image
from orthokeep.vision.data.formats.per_image import Pairing
from orthokeep.vision.data.sample import Label, Sample, around, labelled
from orthokeep.vision.data.splits import Splits

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_NOT_CLASSES = ("__ignore__", "_background_")


class _Shape(BaseModel):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None  # a polygon
    group_id: int | str | None = None

    def outline(self) -> list[tuple[float, float]]:
        if self.shape_type == "circle" and len(self.points) == 2:
            (x, y), radius = self.points[0], math.dist(*self.points)
            return [(x - radius, y - radius), (x + radius, y + radius)]
        return [] if self.shape_type in _WITHOUT_AREA else self.points


class _File(BaseModel):
    shapes: list[_Shape]
    imagePath: str | None = None
    imageWidth: float | None = None
    imageHeight: float | None = None


def find(root: Path) -> Splits:
    """A file that has an image's stem counts whatever it holds, so that a broken one is named."""
    found = {path: kinds.kind_of(path) for path in files_in(root, {".json"}, deep=True)}
    folders = {path.parent for path, kind in found.items() if kind == kinds.LABELME}
    pairing = Pairing(root)
    labels = [
        path
        for path, kind in found.items()
        if kind == kinds.LABELME
        or (not kind and path.parent in folders and pairing.nearest(path, path.stem))
    ]
    return per_image.by_folder(root, labels, _paired)


def label_of(image: Path) -> Path | None:
    label = image.with_suffix(".json")
    return label if label.is_file() and kinds.kind_of(label) == kinds.LABELME else None


def sample_of(image: Path, label: Path) -> Sample:
    return _sample(image, label, _parsed(label))


def _paired(pairing: Pairing, label: Path) -> Sample | None:
    file = _parsed(label)
    image = pairing.image_of(label, file.imagePath or "")
    return _sample(image, label, file) if image else None


def _parsed(label: Path) -> _File:
    with validating(label):
        return _File.model_validate_json(read_data(label))


def _sample(image: Path, label: Path, file: _File) -> Sample:
    """Shapes of one class and one group are the parts of one object."""
    groups: dict[object, tuple[int, str, list[tuple[float, float]]]] = {}
    shapes = [shape for shape in file.shapes if shape.label not in _NOT_CLASSES]
    for index, shape in enumerate(shapes):
        key = index if shape.group_id is None else (shape.label, shape.group_id)
        groups.setdefault(key, (index, shape.label, []))[2].extend(shape.outline())
    objects = [Label(name, around(own), f"{label}: shapes.{n}") for n, name, own in groups.values()]
    sample = labelled(image, objects, label, (file.imageWidth or 0, file.imageHeight or 0))
    return replace(sample, skipped=sample.skipped + len(file.shapes) - len(shapes))

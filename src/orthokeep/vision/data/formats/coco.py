"""COCO: a JSON file for each split, beside the images or under `annotations`."""

import re
import warnings
from functools import partial
from pathlib import Path

from pydantic import BaseModel, JsonValue

from orthokeep.errors import InputError, validating
from orthokeep.io.files import read_text, sized
from orthokeep.vision.data.images import files_in, in_natural_order
from orthokeep.vision.data.sample import (
    WHOLE,
    Box,
    Finder,
    Label,
    Sample,
    Splits,
    labelled,
    upright,
)

_LABEL_FOLDERS = (".", "annotations", "Annotations", "labels")
_SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(BaseModel):
    id: int | str
    name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: Box
    iscrowd: bool = False
    attributes: JsonValue = None

    @property
    def rotation(self) -> float:
        given = self.attributes.get("rotation") if isinstance(self.attributes, dict) else 0
        return given if isinstance(given, int | float) else 0


class _File(BaseModel):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


def find(root: Path) -> Splits:
    files: dict[str, Path] = {}
    for path in (one for name in _LABEL_FOLDERS for one in files_in(root / name, {".json"})):
        if _is_coco(path):
            named = _SPLIT_IN_NAME.search(path.stem.lower())
            split = named[0] if named else WHOLE
            if not files.setdefault(split, path).samefile(path):
                raise InputError(f"{path}: {files[split].name} labels the same split; keep one")
    if root.resolve().name in _LABEL_FOLDERS and not files_in(root):
        root = root.resolve().parent  # the images are in a sibling folder
    return {split: partial(_read, root, path, split) for split, path in files.items()}


def find_above(folder: Path) -> Splits:
    """The split whose images are in `folder`, where the labels lie further up."""
    folder = folder.resolve()
    if named := _SPLIT_IN_NAME.search(folder.name.lower()):
        root = folder.parents[1] if folder.parent.name == "images" else folder.parent
        if read := find(root).get(named[0]):
            return {WHOLE: read}
    return {}


def _is_coco(path: Path) -> bool:
    """Tell labels, broken ones too, from the other JSON files that lie in data sets."""
    if path.stem.startswith(("captions_", "person_keypoints_")):
        return False
    content = sized(path).read_bytes()
    if content.lstrip().startswith(b"["):  # a detector's results
        return False
    return "coco" in path.stem or b'"file_name"' in content or b'"bbox"' in content


def _read(root: Path, path: Path, split: str) -> list[Sample]:
    with validating(path):
        file = _File.model_validate_json(read_text(path))
    names = {category.id: category.name for category in file.categories}
    objects: dict[int | str, list[Label]] = {image.id: [] for image in file.images}
    if len(objects) < len(file.images) or len(names) < len(file.categories):
        raise InputError(f"{path}: two images or two categories share an id")
    for index, item in enumerate(file.annotations):
        if item.image_id not in objects:
            raise InputError(f"{path}: annotations.{index}: no image has id {item.image_id!r}")
        if item.category_id not in names:
            raise InputError(
                f"{path}: annotations.{index}: no category has id {item.category_id!r}"
            )
        if not item.iscrowd:
            x, y, width, height = item.bbox
            box = upright((x, y, x + width, y + height), item.rotation)
            place = f"{path}: annotations.{index}"
            objects[item.image_id].append(Label(names[item.category_id], box, place))
    if crowds := sum(item.iscrowd for item in file.annotations):
        warnings.warn(f"{path}: skipped crowd regions: {crowds}", stacklevel=2)

    subset = path.stem.removeprefix("instances_")
    folders = [base / name for name in (subset, split, ".") for base in (root, root / "images")]
    samples, finder = {}, Finder(root, folders)
    for image in file.images:
        found = finder.image(image.file_name, path)
        if found in samples:
            raise InputError(f"{path}: lists {image.file_name} twice")
        samples[found] = labelled(
            found, objects[image.id], path, (image.width or 0, image.height or 0)
        )
    return [samples[image] for image in in_natural_order(samples)]

"""YOLO: a text file for each image, with the class names in a YAML file or a list."""

import math
import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import yaml
from pydantic import BaseModel

from orthokeep.errors import InputError, listing, validating
from orthokeep.io.files import LARGEST_SETTINGS, read_text
from orthokeep.vision.data.images import files_in, image_size
from orthokeep.vision.data.sample import WHOLE, Box, Label, Sample, Splits, labelled

_NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels")
_SPLITS = ("train", "val", "valid", "validation", "test")
_NULLS = ("", "~", "null", "Null", "NULL")
_POLYGONS_ARE_LOST = "if you drew polygons, CVAT's YOLO export drops them; use its COCO export"
_LARGEST_FRACTION = 1.5  # a box may hang over the edge; beyond this, the numbers are pixels


class _Config(BaseModel):
    names: list[str] | dict[int, str]
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    valid: str | list[str] = ""
    validation: str | list[str] = ""
    test: str | list[str] = ""


def find(root: Path) -> Splits:
    if (found := _config(root)) and (splits := _named_splits(*found)):
        return splits
    images = root / "images" if (root / "images").is_dir() else root
    folders = {split: images / split for split in _SPLITS if images != root}
    folders = {split: folder for split, folder in folders.items() if folder.is_dir()}
    folders |= {one.name[4:-5]: one for one in sorted(root.glob("obj_*_data"))}  # CVAT's
    return {
        split: partial(_read_folder, folder)
        for split, folder in (folders or {WHOLE: images}).items()
        if any(label_of(image) for image in _images_in(folder))
    }


def _images_in(folder: Path) -> list[Path]:
    """Subfolders count in an `images` tree. Elsewhere they may hold anything."""
    in_a_tree = "images" in folder.absolute().parts[-2:] or folder.match("obj_*_data")
    return files_in(folder, deep=in_a_tree)


def _named_splits(path: Path, config: _Config) -> Splits:
    splits: Splits = {}
    for split in _SPLITS:
        if (entry := getattr(config, split)) in _NULLS:
            continue
        # Roboflow names all three splits, also those that it did not export.
        if split == "train" or any(_resolve(path.parent, e, config.path) for e in _listed(entry)):
            splits[split] = partial(_read_entries, path, config, entry)
        else:
            warnings.warn(
                f"{path}: skipped the {split} split: {entry} does not exist", stacklevel=2
            )
    return splits


def _config(folder: Path) -> tuple[Path, _Config] | None:
    for path in sorted(files_in(folder, {".yaml", ".yml"}), key=lambda p: p.stem != "data"):
        try:  # BaseLoader keeps every scalar as text, so the classes `no` and `010` survive
            content = yaml.load(read_text(path, LARGEST_SETTINGS), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{path}: broken YAML: {' '.join(str(error).split())}") from error
        if isinstance(content, dict) and "names" in content:
            if "kpt_shape" in content:
                raise InputError(f"{path}: has keypoint labels; export boxes or polygons")
            with validating(path):
                return path, _Config.model_validate({k.lower(): v for k, v in content.items()})
    return None


def _names(config: _Config) -> dict[int, str]:
    return config.names if isinstance(config.names, dict) else dict(enumerate(config.names))


def _resolve(folder: Path, written: str, base: str = "") -> Path | None:
    """Find a path that may begin with `../`, or with another machine's folders."""
    path = PureWindowsPath(written)
    parts = [part for part in path.parts if part not in ("..", path.anchor)]
    # Never shorten a path past the name of its split, or `test/images` would find all `images`.
    last = max(
        (i for i, part in enumerate(parts) if part.lower() in _SPLITS), default=len(parts) - 1
    )
    tails = [folder.joinpath(*parts[start:]) for start in range(last + 1)]
    exact = folder / base / path.as_posix()
    candidates = [*tails[:1], exact, *tails[1:]]
    return next((candidate for candidate in candidates if candidate.exists()), None)


def _listed(entry: str | list[str]) -> list[str]:
    return [entry] if isinstance(entry, str) else entry


def _read_entries(path: Path, config: _Config, entry: str | list[str]) -> list[Sample]:
    def locate(written: str, source: Path) -> Path:
        if found := _resolve(source.parent, written, config.path):
            return found
        raise InputError(f"{source}: {written} does not exist")

    images = []
    for item in _listed(entry):
        place = locate(item, path)
        if place.is_dir():
            images += files_in(place, deep=True)
        else:
            lines = map(str.strip, read_text(place).splitlines())
            images += [locate(line, place) for line in lines if line]
    return _read(images, _names(config), path)


def _read_folder(folder: Path) -> list[Sample]:
    return _read(_images_in(folder), names_near(folder)[1], folder)


def names_near(folder: Path) -> tuple[Path, dict[int, str]]:
    """The file that names the classes, and the names."""
    for place in (folder, *folder.absolute().parents[:2]):
        if found := _config(place):
            return found[0], _names(found[1])
        for path in (base / name for base in (place, place / "labels") for name in _NAME_LISTS):
            if path.is_file():
                return path, dict(enumerate(read_text(path).splitlines()))
    raise InputError(
        f"{folder}: YOLO labels need a data.yaml or classes.txt that names the classes"
    )


def label_of(image: Path) -> Path | None:
    """The text file under the nearest `labels` in place of `images`, or beside the image."""
    beside = image.absolute().with_suffix(".txt")
    mirrored = [
        parent.with_name("labels") / beside.relative_to(parent)
        for parent in beside.parents
        if parent.name == "images"
    ]
    paths = (one for path in (*mirrored[:1], beside) for one in (path, path.with_suffix(".TXT")))
    return next((path for path in paths if path.is_file()), None)


def _read(images: list[Path], names: dict[int, str], source: Path) -> list[Sample]:
    labels = [label_of(image) for image in images]
    if images and not any(labels):
        raise InputError(f"{source}: found no label file for the images in {images[0].parent}")
    if bare := labels.count(None):
        message = f"{source}: images with no label file, taken to show no objects: {bare}"
        warnings.warn(message, stacklevel=2)
    pairs = zip(images, labels, strict=True)
    samples = [sample_of(image, label, names) for image, label in pairs]
    if _mostly_empty(samples):
        empty = sum(not sample.names for sample in samples)
        message = f"{source}: {empty} of {len(samples)} images have no box; {_POLYGONS_ARE_LOST}"
        warnings.warn(message, stacklevel=2)
    return samples


class Lost(NamedTuple):
    message: str
    surely: bool  # nothing new is left, and the export looks like one that dropped them


def lost_classes(folder: Path, samples: list[Sample], known: Collection[str]) -> Lost | None:
    """The classes that are named, are not `known`, and have no box."""
    if not any(label_of(one.image) for one in samples[:100]):
        return None
    try:
        path, names = names_near(folder)
    except InputError:
        return None
    there = {"", *known, *(name for sample in samples for name in sample.names)}
    if not (lost := [name for name in names.values() if name.strip() not in there]):
        return None
    return Lost(
        f"{path}: names {listing(lost)}, of which there is no box; {_POLYGONS_ARE_LOST}",
        there <= {"", *known} and (path.name == "obj.names" or _mostly_empty(samples)),
    )


def _mostly_empty(samples: list[Sample]) -> bool:
    return 2 * sum(not sample.names for sample in samples) > len(samples)


def sample_of(image: Path, label: Path | None, names: dict[int, str]) -> Sample:
    return labelled(image, _objects(label, names, image_size(image)) if label else [], label)


def _objects(label: Path, names: dict[int, str], size: tuple[int, int]) -> list[Label]:
    objects = []
    for number, line in enumerate(read_text(label).splitlines(), 1):
        if line.strip():
            try:
                name, (x0, y0, x1, y1) = _parse(line, names)
            except ValueError as error:
                raise InputError(f"{label}: line {number}: {error}") from error
            box = x0 * size[0], y0 * size[1], x1 * size[0], y1 * size[1]
            objects.append(Label(name, box, f"{label}: line {number}"))
    return objects


def _parse(line: str, names: dict[int, str]) -> tuple[str, Box]:
    index, *values = map(float, line.split())
    if index not in names:
        raise ValueError(f"class {index:g} is not among the {len(names)} class names")
    if not all(map(math.isfinite, values)):
        raise ValueError("a coordinate is not a number")
    if any(abs(value) > _LARGEST_FRACTION for value in values):
        raise ValueError("coordinates must be fractions of the image, not pixels")
    if len(values) == 4:
        x, y, width, height = values
        return names[int(index)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"{len(values)} coordinates are neither a box nor a polygon")
    xs, ys = values[::2], values[1::2]
    return names[int(index)], (min(xs), min(ys), max(xs), max(ys))

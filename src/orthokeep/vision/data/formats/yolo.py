"""YOLO: a text file for each image, with the class names in a YAML file or a list."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import read_data
from orthokeep.vision.data.directories import files_in
from orthokeep.vision.data.formats import per_image
from orthokeep.vision.data.formats.per_image import Pairing
from orthokeep.vision.data.formats.yolo_config import (
    SPLITS,
    Config,
    config_in,
    located,
    names_near,
    read_config,
)
from orthokeep.vision.data.formats.yolo_rows import objects_in
from orthokeep.vision.data.images import SUFFIXES, images_in
from orthokeep.vision.data.sample import Sample, class_name, labelled, unescaped
from orthokeep.vision.data.splits import WHOLE, Split, Splits, readable

_POLYGONS_ARE_LOST = "if you drew polygons, CVAT's YOLO export drops them; use its COCO export"


def find(root: Path) -> Splits:
    if (config := config_in(root)) and (splits := _named_splits(config)):
        return splits
    images = root / "images" if (root / "images").is_dir() else root
    folders = {split: images / split for split in SPLITS if images != root}
    folders = {split: folder for split, folder in folders.items() if folder.is_dir()}
    folders |= {one.name[4:-5]: one for one in sorted(root.glob("obj_*_data"))}  # CVAT's
    if not folders and (splits := _listed_splits(root)):
        return splits
    return {
        split: _of_folder(folder, own)
        for split, folder in (folders or {WHOLE: images}).items()
        if any(map(label_of, own := _images_in(folder)))
    }


def of_config(path: Path) -> tuple[Path, Splits]:
    """And the data set's folder."""
    if not (config := read_config(path)) or not (splits := _named_splits(config)):
        raise InputError(
            f"{path}: names no train, val or test split, as Ultralytics' data.yaml does"
        )
    return config.base(), splits


def find_apart(root: Path, labels: Sequence[Path]) -> Splits:
    """Labels in a folder of any name, beside that of their images."""
    names, pairing = cache(names_near), Pairing(root)

    def read(pairing: Pairing, label: Path) -> Sample | None:
        image = pairing.image_of(label)
        return sample_of(image, label, names(label.parent)[1]) if image else None

    everything = (
        one
        for folder in sorted({one.parent for one in labels})
        for one in files_in(folder, {".txt"})
    )
    return per_image.by_folder(
        root, [one for one in everything if pairing.nearest(one, one.stem)], read
    )


def _images_in(folder: Path) -> list[Path]:
    """Subfolders count in an `images` tree. Elsewhere they may hold anything."""
    in_a_tree = "images" in folder.absolute().parts[-2:] or folder.match("obj_*_data")
    return images_in(folder, deep=in_a_tree)


def _of_folder(folder: Path, images: list[Path]) -> Split:
    return _split(lambda: images, lambda: names_near(folder)[1], folder)


def _named_splits(config: Config) -> Splits:
    splits, base = Splits(), config.base()
    for split, entries in config.entries.items():
        # Roboflow names all three splits, also those that it did not export.
        if split == "train" or any(located(config.file.parent, one, base) for one in entries):
            images = partial(_listed_images, config.file, entries, base)
            splits[split] = _split(images, config.class_names, config.file)
        else:
            warn(f"{config.file}: skipped the {split} split: {listing(entries)} does not exist")
    return splits


def _listed_splits(root: Path) -> Splits:
    """Darknet's: a list of images for each split, beside the list of names."""
    splits, named = Splits(), files_in(root, {".names"}) or (root / "classes.txt").is_file()
    for path in files_in(root, {".txt"}) if named else ():
        if path.stem.lower() in SPLITS:
            first = read_data(path).strip().partition("\n")[0].strip()
            if Path(first).suffix.lower() in SUFFIXES:
                images = partial(_listed_images, path, [path.name], root)
                splits[path.stem] = _split(images, lambda: names_near(root)[1], path)
    return splits


def _listed_images(source: Path, entries: Sequence[str], base: Path) -> list[Path]:
    def locate(written: str, source: Path, base: Path) -> Path:
        if found := located(source.parent, written, base):
            return found
        raise InputError(f"{source}: {written} does not exist")

    images = []
    for entry in entries:
        if (place := locate(entry, source, base)).is_dir():
            images += images_in(place, deep=True)
        elif place.suffix.lower() in SUFFIXES:
            images.append(place)
        else:
            lines = filter(None, map(str.strip, read_data(place).splitlines()))
            images += [
                locate(one, place, place.parent if one[:2] == "./" else base) for one in lines
            ]
    return list(dict.fromkeys(images))


def _split(
    images: Callable[[], list[Path]], names: Callable[[], Mapping[int, str]], source: Path
) -> Split:
    def files() -> Iterator[Path]:
        """With the label files that lie among its own and have no image."""
        yield from (own := images())
        yield from filter(None, map(label_of, own))
        apart = {one for folder in {image.parent for image in own} for one in label_folders(folder)}
        yield from (label for folder in apart for label in files_in(folder, {".txt"}))

    return Split(lambda: _read(images(), names(), source), files)


def label_folders(folder: Path) -> list[Path]:
    """The one with `labels` in place of the nearest `images`, if there is such a name."""
    parts = folder.absolute().parts
    trees = [index for index, name in enumerate(parts) if name == "images"][-1:]
    return [Path(*parts[:index], "labels", *parts[index + 1 :]) for index in trees]


def label_of(image: Path) -> Path | None:
    folders = *label_folders(image.parent), image.parent
    paths = (folder / f"{image.stem}.{suffix}" for folder in folders for suffix in ("txt", "TXT"))
    others = (_labels_in(one, one.stat().st_mtime_ns) for one in folders if one.is_dir())
    escaped = filter(None, (own.get(unescaped(image.stem)) for own in others))
    return next((path for path in paths if path.is_file()), None) or next(escaped, None)


@lru_cache(8)
def _labels_in(folder: Path, _changed: int) -> dict[str, Path]:
    return {unescaped(path.stem): path for path in files_in(folder, {".txt"})}


def _read(images: list[Path], names: Mapping[int, str], source: Path) -> list[Sample]:
    labels = {image: label_of(image) for image in images}
    if images and not any(labels.values()):
        others = [one for f in label_folders(images[0].parent) for one in files_in(f, {".txt"})]
        unfit = (
            f"; {len(others)} label files fit no image, such as {others[0].name}" if others else ""
        )
        raise InputError(
            f"{source}: found no label file for the images in {images[0].parent}{unfit}"
        )
    samples = readable(lambda image: sample_of(image, labels[image], names), images)
    if bare := [sample.image.name for sample in samples if not sample.label]:
        warn(
            f"{source}: images with no label file, taken to show no objects: {len(bare)}, such as "
            f"{bare[0]}"
        )
    if _mostly_empty(samples):
        empty = sum(not sample.names for sample in samples)
        warn(f"{source}: {empty} of {len(samples)} images have no box; {_POLYGONS_ARE_LOST}")
    return samples


def sample_of(image: Path, label: Path | None, names: Mapping[int, str]) -> Sample:
    """A row that is repeated counts once, as in Ultralytics."""
    objects = objects_in(label, names) if label else []
    once = {(one.name, one.box): one for one in objects}
    return replace(labelled(image, once.values(), label, unit=1), repeated=len(objects) - len(once))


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
    if not (lost := [name for name in names.values() if class_name(name) not in there]):
        return None
    return Lost(
        f"{path}: names {listing(lost)}, of which there is no box; {_POLYGONS_ARE_LOST}",
        there <= {"", *known} and (path.name == "obj.names" or _mostly_empty(samples)),
    )


def _mostly_empty(samples: list[Sample]) -> bool:
    return 2 * sum(not sample.names for sample in samples) > len(samples)

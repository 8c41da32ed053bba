"""Pascal VOC: an XML file for each image, beside it or under `Annotations`."""

import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from orthokeep.errors import InputError
from orthokeep.files import read_text
from orthokeep.vision.data.sample import WHOLE, Sample, Splits, labelled
from orthokeep.vision.images import files_in

_LABEL_FOLDERS = ("Annotations", "annotations", "labels", ".")
_IMAGE_FOLDERS = ("JPEGImages", "images", ".")
_LISTS = ("train", "trainval", "val", "valid", "test", "default")


def find(root: Path) -> Splits:
    labels = _first_files(root, _LABEL_FOLDERS, {".xml"})
    if not labels:
        return {}
    lists = [root / "ImageSets" / "Main" / f"{name}.txt" for name in _LISTS]
    splits: Splits = {
        path.stem: partial(_read, root, labels, path) for path in lists if path.is_file()
    }
    return splits or {WHOLE: partial(_read, root, labels, None)}


def _first_files(root: Path, folders: tuple[str, ...], *suffixes: set[str]) -> list[Path]:
    return next(filter(None, (files_in(root / name, *suffixes) for name in folders)), [])


def _read(root: Path, labels: list[Path], chosen: Path | None) -> list[Sample]:
    images = defaultdict(list)
    for image in _first_files(root, _IMAGE_FOLDERS):
        images[image.stem].append(image)
    if chosen:
        stems = {line.strip() for line in read_text(chosen).splitlines()} - {""}
        if missing := stems - {label.stem for label in labels}:
            raise InputError(f"{chosen}: lists {min(missing)}, which has no XML file")
        labels = [label for label in labels if label.stem in stems]
    samples = [_sample(label, images) for label in labels]
    unlabelled = images.keys() - {sample.image.stem for sample in samples}
    if unlabelled and not chosen:
        warnings.warn(f"{root}: skipped images with no XML file: {len(unlabelled)}", stacklevel=2)
    return samples


def _sample(label: Path, images: dict[str, list[Path]]) -> Sample:
    try:
        root = ElementTree.fromstring(label.read_bytes())
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{label}: broken XML: {error}") from error
    if root.tag != "annotation":
        raise InputError(f"{label}: not Pascal VOC: its root is <{root.tag}>, not <annotation>")

    def number(element: Element, key: str, default: str = "") -> float:
        text = element.findtext(key) or default
        try:
            return float(text)
        except ValueError:
            raise InputError(f"{label}: {key} is {text!r}, not a number") from None

    # Renaming files leaves <filename> stale, so the label file's own name comes first.
    named = PureWindowsPath((root.findtext("filename") or "").strip())
    found = images.get(label.stem) or images.get(named.stem) or []
    found = [image for image in found if image.name == named.name] or found
    if len(found) != 1:
        cause = "fits several images" if found else "its image is missing"
        raise InputError(f"{label}: {cause}")
    corners = [f"bndbox/{corner}" for corner in ("xmin", "ymin", "xmax", "ymax")]
    objects = [
        (item.findtext("name") or "", [number(item, corner) for corner in corners])
        for item in root.findall("object")
    ]
    declared = number(root, "size/width", "0"), number(root, "size/height", "0")
    return labelled(found[0], objects, label, declared)

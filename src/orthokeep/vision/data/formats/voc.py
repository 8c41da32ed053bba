"""Pascal VOC: an XML file for each image, beside it or under `Annotations`."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

from orthokeep.errors import InputError
from orthokeep.io.files import read_text
from orthokeep.vision.data.formats.xmlfile import XmlFile
from orthokeep.vision.data.images import files_in
from orthokeep.vision.data.sample import WHOLE, Label, Sample, Splits, labelled, upright

_LABEL_FOLDERS = ("Annotations", "annotations", "labels", ".")
_IMAGE_FOLDERS = ("JPEGImages", "images", ".")
_LISTS = ("train", "trainval", "val", "valid", "validation", "test", "default")


def find(root: Path) -> Splits:
    labels = _first_files(root, _LABEL_FOLDERS, {".xml"})
    if not labels:
        return {}
    lists = files_in(root / "ImageSets" / "Main", {".txt"})
    splits: Splits = {
        path.stem: partial(_read, root, labels, path)
        for path in lists
        if path.stem.lower() in _LISTS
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
    samples = [sample_of(label, images) for label in labels]
    unlabelled = images.keys() - {sample.image.stem for sample in samples}
    if unlabelled and not chosen:
        warnings.warn(f"{root}: skipped images with no XML file: {len(unlabelled)}", stacklevel=2)
    return samples


def sample_of(label: Path, images: Mapping[str, list[Path]]) -> Sample:
    """`images` are by their stems."""
    file = XmlFile(label)
    root = file.root
    if root.tag != "annotation":
        raise InputError(f"{label}: not Pascal VOC: its root is <{root.tag}>, not <annotation>")
    # Renaming files leaves <filename> stale, so the label file's own name comes first.
    named = PureWindowsPath((root.findtext("filename") or "").strip())
    found = images.get(label.stem) or images.get(named.stem) or []
    found = [image for image in found if image.name == named.name] or found
    if len(found) != 1:
        cause = "fits several images" if found else "its image is missing"
        raise InputError(f"{label}: {cause}")
    objects = [_label(file, one) for one in root.findall("object")]
    declared = file.number(root, "size/width", "0"), file.number(root, "size/height", "0")
    return labelled(found[0], objects, label, declared)


def _label(file: XmlFile, one: Element) -> Label:
    box = [file.number(one, f"bndbox/{corner}") for corner in ("xmin", "ymin", "xmax", "ymax")]
    degrees = file.number(one, "attributes/attribute[name='rotation']/value", "0")
    return Label(one.findtext("name") or "", upright(box, degrees), file.place(one))


def label_of(image: Path) -> Path | None:
    """Beside it or, for a photograph and not a mask, in a folder of labels."""
    siblings = _LABEL_FOLDERS[:-1] if image.parent.name in _IMAGE_FOLDERS else ()
    folders = image.parent, *(image.parent.with_name(name) for name in siblings)
    paths = (folder / f"{image.stem}.{suffix}" for folder in folders for suffix in ("xml", "XML"))
    return next((path for path in paths if path.is_file()), None)

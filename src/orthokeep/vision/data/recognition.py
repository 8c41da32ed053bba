"""Recognising the format and the layout of a data set."""

import re
from collections.abc import Sequence
from pathlib import Path

from orthokeep.errors import InputError
from orthokeep.io.files import read_data
from orthokeep.vision.data import accounting
from orthokeep.vision.data.directories import files_in, subfolders
from orthokeep.vision.data.formats import (
    cvat,
    folders,
    kinds,
    labelme,
    per_split,
    voc,
    yolo,
    yolo_config,
)
from orthokeep.vision.data.images import images_in
from orthokeep.vision.data.splits import Splits, joined, split_folders

FORMATS = "Pascal VOC, YOLO, COCO, CVAT, LabelMe, Label Studio, NDJSON or CSV"


class NoLabelsError(InputError):
    has_label_files = False  # which cannot be used


def of_file(path: Path) -> tuple[Path, Splits]:
    """The data set that one file describes, and its folder."""
    folder = path.parent
    if path.suffix.lower() in yolo_config.SUFFIXES:
        return yolo.of_config(path)
    kind = kinds.kind_of(path) if path.suffix.lower() in kinds.SUFFIXES else None
    if kind in per_split.PARSERS:
        root = per_split.images_root(folder)
        return root, per_split.of_files(root, [path])
    if kind == kinds.CVAT:
        return folder, cvat.of_file(path)
    if kind and kind.advice:
        raise InputError(f"{path}: is {kind.name}, which is not read; {kind.advice}")
    raise InputError(f"{path}: not a folder, a ZIP file, a data.yaml or a whole split's label file")


def of_folder(root: Path) -> tuple[Splits, bool]:
    """And whether they have boxes, or else a folder for each class."""
    splits = _in_the_usual_places(root) or _in_split_folders(root) or _beside_the_usual(root)
    if splits:
        return splits, True
    labels = _label_files(root)
    if labels and (splits := _elsewhere(root, labels)):
        return splits, True
    names = {one.name for top in subfolders(root) for one in (top, *subfolders(top))}
    labels = {path: kind for path, kind in labels.items() if not _repeats(path, kind, names)}
    if not labels and (splits := folders.find(root)):
        return splits, False
    raise _nothing_in(root, labels)


def _in_the_usual_places(folder: Path) -> Splits:
    found = cvat.find(folder) or voc.find(folder) or per_split.find(folder, formats=[kinds.COCO])
    return found or yolo.find(folder)


def _beside_the_usual(folder: Path) -> Splits:
    return per_split.find(folder) or per_split.find_above(folder)


def _in_split_folders(root: Path) -> Splits:
    return joined((one.name, own) for one in split_folders(root) for own in _anywhere(one).values())


def _anywhere(folder: Path) -> Splits:
    found = _in_the_usual_places(folder) or _in_split_folders(folder) or per_split.find(folder)
    return found or _elsewhere(folder, _label_files(folder))


def _label_files(root: Path) -> dict[Path, kinds.Kind]:
    found = ((path, kinds.kind_of(path)) for path in files_in(root, kinds.SUFFIXES, deep=True))
    return {path: kind for path, kind in found if kind}


def _elsewhere(root: Path, labels: dict[Path, kinds.Kind]) -> Splits:
    """Each subfolder may be a data set of its own, or the labels may lie apart from the images."""
    holders = {path.parts[len(root.parts)] for path in labels}
    whole = [one for one in subfolders(root) if one.name in holders and images_in(one, deep=True)]
    if len(whole) == len(holders) and (splits := _of_subfolders(whole)):
        return splits
    found = voc.find_anywhere(root) or labelme.find(root) or per_split.of_files(root, [*labels])
    rows = [path for path, kind in labels.items() if kind == kinds.YOLO]
    return found or _of_subfolders(whole) or yolo.find_apart(root, rows)


def _of_subfolders(places: Sequence[Path]) -> Splits:
    return joined(pair for one in places for pair in _anywhere(one).items())


def _repeats(path: Path, kind: kinds.Kind, folder_names: set[str]) -> bool:
    """Whether it is a table of classes that only says again what the folders say."""
    if kind != kinds.CLASS_TABLE:
        return False
    return not folder_names.isdisjoint(re.split(r'\s*["\n,;\t]\s*', read_data(path)))


def _nothing_in(root: Path, labels: dict[Path, kinds.Kind]) -> NoLabelsError:
    found = [accounting.summary_of(root, accounting.files_under(root), "images")]
    for kind in (kinds.UNKNOWN, kinds.CLASS_TABLE):
        if path := next((one for one in labels if labels[one] == kind), None):
            found.append(f"{path.relative_to(root)}, which is {kind.name} ({kind.advice})")
    classes = "" if labels else ", and no folder of images for each class"
    what = "; ".join(filter(None, found)) or "no image and no label file"
    error = NoLabelsError(
        f"{root}: found no {FORMATS} labels of its images{classes}. It has {what}"
    )
    error.has_label_files = bool(labels)
    return error

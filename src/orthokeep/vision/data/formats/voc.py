"""Pascal VOC: an XML file for each image, beside it or in a folder of labels."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element

from orthokeep.errors import InputError
from orthokeep.io.files import read_data
from orthokeep.vision.data.directories import files_in
from orthokeep.vision.data.formats import kinds, per_image
from orthokeep.vision.data.formats.per_image import IMAGE_FOLDERS, LABEL_FOLDERS, Pairing
from orthokeep.vision.data.formats.xmlfile import XmlFile
from orthokeep.vision.data.sample import Label, Sample, labelled, upright
from orthokeep.vision.data.splits import Split, Splits

_LISTS = ("train", "trainval", "val", "valid", "validation", "test", "default")


def find(root: Path) -> Splits:
    """If there are labels in the usual places. Then those elsewhere count too."""
    usual = [one for name in LABEL_FOLDERS for one in files_in(root / name, {".xml"}, deep=True)]
    pairing = Pairing(root)
    found = any(_is_label(pairing, one) for one in (*usual, *files_in(root, {".xml"})))
    return find_anywhere(root) if found else {}


def find_anywhere(root: Path) -> Splits:
    pairing = Pairing(root)
    labels = [one for one in files_in(root, {".xml"}, deep=True) if _is_label(pairing, one)]
    lists = [
        one for one in files_in(root / "ImageSets" / "Main", {".txt"}) if one.stem.lower() in _LISTS
    ]
    if not labels or not lists:
        return per_image.by_folder(root, labels, _paired)
    return {path.stem: _listed_split(pairing, labels, path) for path in lists}


def _is_label(pairing: Pairing, path: Path) -> bool:
    """One that has an image's stem counts whatever it holds, so that a broken one is named."""
    kind = kinds.kind_of(path)
    unsure = not kind and (path.parent.name in LABEL_FOLDERS or pairing.nearest(path, path.stem))
    return kind == kinds.VOC or bool(unsure)


def _listed_split(pairing: Pairing, labels: Sequence[Path], listing: Path) -> Split:
    def chosen() -> Split:
        """A line is the path within the folder of labels, or only the stem."""
        lines = {line.strip().replace("\\", "/") for line in read_data(listing).splitlines()}
        by_stem = {label.stem: label for label in labels}
        by_line = by_stem | {
            PurePosixPath(
                *label.parts[len(pairing.root.parts) + 1 : -1], label.stem
            ).as_posix(): label
            for label in sorted(labels, key=lambda one: _in_a_usual_place(pairing, one))
        }
        if missing := lines - by_line.keys() - {""}:
            raise InputError(f"{listing}: lists {min(missing)}, which has no XML file")
        own = {by_line[line] for line in lines if line}
        return per_image.split_of(pairing, [label for label in labels if label in own], _paired)

    return Split(lambda: chosen().read(), lambda: chosen().files())


def _in_a_usual_place(pairing: Pairing, label: Path) -> bool:
    return label.parts[len(pairing.root.parts)] in (*LABEL_FOLDERS, label.name)


def _paired(pairing: Pairing, label: Path) -> Sample | None:
    file = _parsed(label)
    if image := pairing.image_of(label, file.root.findtext("filename") or ""):
        return _sample(image, file)
    if _in_a_usual_place(pairing, label):
        raise InputError(f"{label}: its image is missing")
    return None


def sample_of(image: Path, label: Path) -> Sample:
    return _sample(image, _parsed(label))


def _parsed(label: Path) -> XmlFile:
    file = XmlFile(label)
    if (tag := file.root.tag) != "annotation":
        raise InputError(f"{label}: not Pascal VOC: its root is <{tag}>, not <annotation>")
    return file


def _sample(image: Path, file: XmlFile) -> Sample:
    root, objects = file.root, file.root.findall("object")
    boxes = [[file.number(one, f"bndbox/{corner}") for corner in kinds.CORNERS] for one in objects]
    shifts, labels = _shifts(root, boxes), []
    for one, box in zip(objects, boxes, strict=True):
        degrees = file.number(one, "attributes/attribute[name='rotation']/value", "0")
        if box[0] < box[2] and box[1] < box[3]:  # A stray click stays a box with no area.
            box = [value - shift for value, shift in zip(box, shifts, strict=True)]
        labels.append(Label(one.findtext("name") or "", upright(box, degrees), file.place(one)))
    declared = file.number(root, "size/width", "0"), file.number(root, "size/height", "0")
    return labelled(image, labels, file.path, declared)


def _shifts(root: Element, boxes: Sequence[Sequence[float]]) -> tuple[int, int, int, int]:
    """What to take from a file's corners.

    VOC counts pixels from 1, and a box includes its last one. Roboflow adds 1 to every corner
    instead. CVAT counts from 0, as must any file that has a 0 or a fraction.
    """
    values = [value for box in boxes for value in box]
    of_cvat = root.find("object/attributes") is not None
    if of_cvat or any(value <= 0 or not value.is_integer() for value in values):
        return 0, 0, 0, 0
    return (1, 1, 1, 1) if "roboflow" in root.findtext("source/database", "") else (1, 1, 0, 0)


def label_folders(folder: Path) -> list[Path]:
    """In which the labels of a folder's photographs may lie. A folder of masks has none."""
    parts = folder.absolute().parts
    trees = [index for index, name in enumerate(parts) if name in IMAGE_FOLDERS][-1:]
    return [Path(*parts[:n], name, *parts[n + 1 :]) for n in trees for name in LABEL_FOLDERS]


def label_of(image: Path) -> Path | None:
    folders = image.parent, *label_folders(image.parent)
    paths = (folder / f"{image.stem}.{suffix}" for folder in folders for suffix in ("xml", "XML"))
    return next((path for path in paths if path.is_file()), None)

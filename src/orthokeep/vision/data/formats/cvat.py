"""CVAT's own XML, for images or for a video's frames: one file, and the images in `images`."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from xml.etree.ElementTree import Element

from orthokeep.errors import InputError
from orthokeep.vision.data.directories import files_in
from orthokeep.vision.data.formats import kinds
from orthokeep.vision.data.formats.lookup import ImageLookup
from orthokeep.vision.data.formats.xmlfile import XmlFile
from orthokeep.vision.data.images import images_in
from orthokeep.vision.data.sample import Label, Sample, around, labelled, upright
from orthokeep.vision.data.splits import WHOLE, Split, Splits, readable

_WITH_AREA = ("box", "polygon", "ellipse", "mask")


def find(root: Path) -> Splits:
    paths = files_in(root, {".xml"})
    paths = [path for path in paths if path.stem == "annotations"] or paths[:1]
    return of_file(paths[0]) if paths and kinds.kind_of(paths[0]) == kinds.CVAT else {}


def of_file(path: Path) -> Splits:
    file, subsets = XmlFile(path), defaultdict[str, list[Element]](list)
    if file.root.find("track") is not None and file.root.find("image") is None:
        return {WHOLE: Split(partial(_read_frames, file), lambda: [path])}
    for image in file.root.iterfind("image"):
        subsets[image.get("subset") or WHOLE].append(image)
    return {name: _subset(file, name, own) for name, own in subsets.items()}


def _subset(file: XmlFile, name: str, images: list[Element]) -> Split:
    root = file.path.parent
    lookup = ImageLookup(root, [root / "images" / name, root / "images", root])

    def image_of(image: Element) -> Path:
        return lookup.image([image.get("name", "")], file.place(image))

    def sample_of(image: Element) -> Sample:
        shapes = [_label(file, one, one.get("label", "")) for one in image if one.tag in _WITH_AREA]
        size = file.number(image, "width", "0"), file.number(image, "height", "0")
        return labelled(image_of(image), shapes, file.path, size)

    def read() -> list[Sample]:
        _count_skipped(file, [shape for image in images for shape in image])
        return readable(sample_of, images)

    return Split(read, lambda: chain([file.path], map(image_of, images)))


def _read_frames(file: XmlFile) -> list[Sample]:
    frames = {path.stem: path for path in images_in(file.path.parent / "images", deep=True)}
    if not frames:
        raise InputError(f"{file.path}: has no frames beside it; export it with its images")
    if len({track.get("task_id") for track in file.root.iterfind("track")}) > 1:
        raise InputError(f"{file.path}: has several videos; export it as CVAT for images")
    labels: dict[str, list[Label]] = {stem: [] for stem in frames}
    _count_skipped(file, file.root.findall("track/*"))
    for track in file.root.iterfind("track"):
        for shape in track:
            if shape.tag in _WITH_AREA and shape.get("outside") != "1":
                if (stem := f"frame_{file.number(shape, 'frame'):06.0f}") not in frames:
                    raise InputError(f"{file.place(shape)}: its image {stem} is missing")
                labels[stem].append(_label(file, shape, track.get("label", "")))
    size = [file.root.findtext(f"meta//original_size/{side}", "") for side in ("width", "height")]
    declared = (int(size[0]), int(size[1])) if all(map(str.isdecimal, size)) else None
    return [labelled(frames[stem], own, file.path, declared) for stem, own in labels.items()]


def _count_skipped(file: XmlFile, shapes: list[Element]) -> None:
    if others := [shape.tag for shape in shapes if shape.tag not in _WITH_AREA]:
        tags = ", ".join(sorted(set(others)))
        warnings.warn(
            f"{file.path}: skipped shapes with no area ({tags}): {len(others)}", stacklevel=2
        )


def _label(file: XmlFile, shape: Element, name: str) -> Label:
    try:
        return Label(name, _box(file, shape), file.place(shape))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{file.place(shape)}: a broken {shape.tag}: {error}") from error


def _box(file: XmlFile, shape: Element) -> Sequence[float]:
    def numbers(*keys: str) -> list[float]:
        return [file.number(shape, key) for key in keys]

    if shape.tag == "polygon":
        return around([[*map(float, one.split(","))] for one in shape.get("points", "").split(";")])
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return x, y, x + width, y + height
    degrees = file.number(shape, "rotation", "0")
    if shape.tag == "box":
        return upright(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y, a, b = numbers("cx", "cy", "rx", "ry")
    a, b = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    return x - a, y - b, x + a, y + b

"""CVAT's own XML, for images or for a video's frames: one file, and the images in `images`."""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from orthokeep.errors import InputError
from orthokeep.vision.data.formats.xmlfile import XmlFile
from orthokeep.vision.data.images import files_in
from orthokeep.vision.data.sample import (
    WHOLE,
    Finder,
    Label,
    Sample,
    Splits,
    labelled,
    upright,
)

_WITH_AREA = ("box", "polygon", "ellipse", "mask")
_START = 1000  # bytes, within which the root element begins


def find(root: Path) -> Splits:
    paths = files_in(root, {".xml"})
    paths = [path for path in paths if path.stem == "annotations"] or paths[:1]
    if not paths or not _is_cvat(paths[0]):
        return {}
    file, subsets = XmlFile(paths[0]), defaultdict[str, list[Element]](list)
    if file.root.find("track") is not None and file.root.find("image") is None:
        return {WHOLE: partial(_read_frames, file)}
    for image in file.root.iterfind("image"):
        subsets[image.get("subset") or WHOLE].append(image)
    return {name: partial(_read_images, file, name, own) for name, own in subsets.items()}


def _is_cvat(path: Path) -> bool:
    with path.open("rb") as file:
        return b"<annotations>" in file.read(_START)


def _read_images(file: XmlFile, subset: str, images: list[Element]) -> list[Sample]:
    root = file.path.parent
    finder = Finder(root, [root / "images" / subset, root / "images", root])
    _count_skipped(file, [shape for image in images for shape in image])
    return [
        labelled(
            finder.image(image.get("name", ""), file.place(image)),
            [_label(file, one, one.get("label", "")) for one in image if one.tag in _WITH_AREA],
            file.place(image),
            (file.number(image, "width", "0"), file.number(image, "height", "0")),
        )
        for image in images
    ]


def _read_frames(file: XmlFile) -> list[Sample]:
    frames = {path.stem: path for path in files_in(file.path.parent / "images", deep=True)}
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
        kinds = ", ".join(sorted(set(others)))
        warnings.warn(
            f"{file.path}: skipped shapes with no area ({kinds}): {len(others)}", stacklevel=2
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
        points = (map(float, point.split(",")) for point in shape.get("points", "").split(";"))
        xs, ys = zip(*points, strict=True)
        return min(xs), min(ys), max(xs), max(ys)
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

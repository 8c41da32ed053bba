"""Telling the format of a label file from its content, also where it is one that we do not read."""

import re
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from orthokeep.io.files import sized


class Kind(NamedTuple):
    name: str
    advice: str | None = None  # for a format that is not read


_TO_COCO = "convert it to COCO or YOLO"

VOC, YOLO, COCO, CVAT = map(Kind, ("Pascal VOC", "YOLO", "COCO", "CVAT"))
LABELME, LABEL_STUDIO, BOX_TABLE = map(Kind, ("LabelMe", "Label Studio", "CSV"))
NDJSON = Kind("Ultralytics' NDJSON")
TOO_DEEP = Kind("JSON that is nested too deep", "the limit is 200 levels")
CLASS_TABLE = Kind("a CSV of each image's class", "put the images into a folder for each class")
UNKNOWN = Kind("an unknown format of boxes", _TO_COCO)

SUFFIXES = {
    ".csv",
    ".json",
    ".jsonl",
    ".manifest",
    ".ndjson",
    ".record",
    ".tfrecord",
    ".txt",
    ".xml",
}

# The usual names of a table's columns, without their underscores and spaces.
COLUMNS = {
    "image": "filename file image imagename imagefile imagepath imageid img imgpath path",
    "class": "class label classname labelname category categoryname name",
    **{f"{x}min": f"{x}min {x}1 {side} {x}tl" for x, side in (("x", "left"), ("y", "top"))},
    **{f"{x}max": f"{x}max {x}2 {side} {x}br" for x, side in (("x", "right"), ("y", "bottom"))},
    **{f"bbox_{part}": f"bbox{part} bbox{part[0]}" for part in ("x", "y", "width", "height")},
    **{f"image_{side}": f"image{side} img{side}" for side in ("width", "height")},
}
CORNERS, CORNER_AND_SIZE = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("bbox_x", "bbox_y", "bbox_width", "bbox_height"),
)

_START = 2**16  # bytes
_TITLE_ROWS, _DEEPEST = 20, 200
_NUMBER = r"[ \t]+[-+]?[\d.]+(?:e[-+]?\d+)?"
_PICTURE = r"\S.*?\.(?:jpe?g|png|bmp|webp|tiff?)"
_VIA = Kind("VGG Image Annotator", "use its export as COCO")
_KERAS = "add the header image,xmin,ymin,xmax,ymax,class"

# The first kind whose words are all near the start of a file is the file's.
_JSON = (
    (LABELME, '"shapes"', '"shape_type"'),
    (LABELME, '"shapes"', '"imagePath"'),
    (LABEL_STUDIO, '"original_width"'),
    (LABEL_STUDIO, '"file_upload"'),
    (LABEL_STUDIO, '"from_name"'),
    (LABEL_STUDIO, '"annotation_id"', '"annotator"'),
    (_VIA, '"shape_attributes"'),
    (_VIA, '"_via_'),
    (Kind("Create ML", "export Pascal VOC, COCO or YOLO"), '"coordinates"', '"label"'),
    (Kind("Supervisely", "use its export as COCO or YOLO"), '"classTitle"'),
    (Kind("Labelbox", _TO_COCO), '"data_row"'),
    (Kind("Datumaro", "export COCO or CVAT for images"), '"label_id"', '"items"'),
    (Kind("VoTT", "use its export as Pascal VOC or CSV"), '"asset"', '"regions"'),
    (Kind("Darwin", "use its export as COCO or Pascal VOC"), '"bounding_box"', '"item"'),
    (Kind("SageMaker Ground Truth", _TO_COCO), '"source-ref"'),
    (Kind("Hugging Face's image folder", _TO_COCO), '"file_name"', '"objects"', '"bbox"'),
)
_XML = (
    (CVAT, "<annotations>"),
    (Kind("the web LabelMe's XML", "convert it to Pascal VOC"), "<annotation", "<polygon>", "<pt>"),
    (Kind("dlib's imglab", "convert it to Pascal VOC"), "<dataset>", "<box "),
    (VOC, "<annotation"),
)
_LINES = (
    (YOLO, rf"\d+(?:\.0*)?(?:{_NUMBER}){{4,}}"),
    (YOLO, r"\d+(?:[.,]0+)?(?:[,;\s]+-?[01](?:[.,]\d+)?(?:e-\d+)?){4,}[,;]?"),
    (Kind("KITTI", _TO_COCO), rf"[a-z]\S*(?:{_NUMBER}){{14,15}}"),
    (Kind("DOTA", _TO_COCO), rf"[\d.]+(?:{_NUMBER}){{7}} +\S+ +[01]"),
    (Kind("MOT", _TO_COCO), r"\d+(?:, ?-?[\d.]+){7,9}"),
    (Kind("a CSV of boxes with no header", _KERAS), rf"{_PICTURE}(?:,[\d.]+){{4}},[^,]*[a-z][^,]*"),
    (Kind("YOLO for Keras", "export YOLO for Darknet"), rf"{_PICTURE}(?: (?:\d+,){{4}}\d+)+"),
    (UNKNOWN, rf"[a-z].*?(?:{_NUMBER}){{4,5}}"),
)


def kind_of(path: Path) -> Kind | None:
    """None if it holds no labels, as a list of classes or a detector's results do."""
    if (suffix := path.suffix.lower()) in (".record", ".tfrecord"):
        return Kind("TFRecord", "export Pascal VOC, COCO or CSV")
    with suppress(OSError), path.open("rb") as file:
        # Only words in ASCII are looked for, and these are they in UTF-16 too.
        start = file.read(_START).replace(b"\0", b"").decode("ascii", "ignore").strip()
        if suffix in (".csv", ".txt"):
            lines = start.splitlines()[:_TITLE_ROWS]
            return _of_table(lines) or _of_lines(lines[:3])
        if suffix in (".ndjson", ".jsonl") and re.search(r'"type":\s*"dataset"', start):
            return NDJSON
        signs = _XML if suffix == ".xml" else _JSON
        if kind := next((kind for kind, *words in signs if all(w in start for w in words)), None):
            return kind
        if suffix == ".json" and not start.startswith("[") and _is_coco(path):
            return COCO
        brackets = re.sub(r'"(?:[^"\\]|\\.)*"|[^\[\]{}]', "", start) if suffix != ".xml" else ""
        if max(accumulate(1 if one in "[{" else -1 for one in brackets), default=0) > _DEEPEST:
            return TOO_DEEP
        return (
            UNKNOWN if re.search(r"[\"<](bbox|boxes|bndbox|x_?min|polygon)[\">]", start) else None
        )
    return None


def column_named(written: str) -> str:
    plain = re.sub(r"[\s_\"-]", "", written.lower())
    return next((name for name, usual in COLUMNS.items() if plain in usual.split()), written)


def _of_table(lines: list[str]) -> Kind | None:
    for line in lines:
        columns = {column_named(cell.strip()) for cell in re.split(r"[,;\t]", line.lower())}
        if "region_shape_attributes" in line:
            return _VIA
        if "isgroupof" in columns:
            return Kind("Open Images", _TO_COCO)
        if "annotation_id" in columns and "annotator" in columns:
            return Kind("Label Studio's CSV", "use its export as JSON")
        if "image" not in columns:
            continue
        if "class" in columns and (columns >= {*CORNERS} or columns >= {*CORNER_AND_SIZE}):
            return BOX_TABLE
        if columns & {"bbox", "x", "cx", "x_center", "xc", *CORNERS}:
            advice = "give it the columns filename, class, xmin, ymin, xmax and ymax, in pixels"
            return Kind("a CSV of boxes with other columns", advice)
        if "class" in columns:
            return CLASS_TABLE
    return None


def _of_lines(lines: list[str]) -> Kind | None:
    for kind, pattern in _LINES:
        if any(re.fullmatch(pattern, line.strip()[:4000], re.IGNORECASE) for line in lines):
            return kind
    return None


def _is_coco(path: Path) -> bool:
    """A broken one too. Its `image_info` files list images that have no labels."""
    if path.stem.startswith(("captions_", "person_keypoints_", "image_info")):
        return False
    content = sized(path).read_bytes().replace(b"\0", b"")  # as in UTF-16
    telling = "coco" in path.stem or b'"file_name"' in content or b'"bbox"' in content
    cut_off = not content.rstrip().endswith(b"}")
    return telling and (cut_off or b'"annotations"' in content)

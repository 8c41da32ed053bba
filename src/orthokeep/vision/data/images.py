"""Opening image files, as a viewer would show them."""

import math
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO
from os import SEEK_CUR, PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath, fetched
from orthokeep.vision.data.directories import files_in

Frame = NDArray[np.uint8] | Image.Image | StrPath

USUAL_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
SUFFIXES = USUAL_SUFFIXES | {
    *(".avif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".mpo"),
    *(".gif", ".jp2", ".pgm", ".ppm"),
}
# Of pictures that we do not read.
OTHER_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".raw", ".rw2"),
    *(".dcm", ".exr", ".jxl", ".psd", ".svg", ".tga"),
}

_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = {5, 6, 7, 8}
_DAMAGED = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error)
_JPEG_ENDS = b"\xff\xd9", bytes(range(90, 250)) + b"\xff\xd9"
_STRAY = 0.002  # the share of pixels at either end that may be dead, or glare
_HEIF = {".heic", ".heif", ".hif"}

if _READS_HEIF := find_spec("pillow_heif") is not None:  # In orthokeep-edge, it is an extra.
    import_module("pillow_heif").register_heif_opener(thumbnails=False)


class RareImageError(InputError):
    """Of an image in a rarer format, many of whose variants no library opens. It is skipped."""


def images_in(folder: Path, *, deep: bool = False) -> list[Path]:
    return files_in(folder, SUFFIXES, deep=deep)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    kind = RareImageError if path.suffix.lower() in SUFFIXES - USUAL_SUFFIXES else InputError
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such image") from error
    except UnidentifiedImageError as error:
        if path.suffix.lower() in _HEIF and not _READS_HEIF:
            raise InputError(f"{path}: HEIF needs an extra: pip install './edge[heif]'") from error
        raise kind(f"{fetched(path)}: not an image") from error
    except (*_DAMAGED, Image.DecompressionBombError) as error:
        raise kind(f"{path}: cannot read the image: {error}") from error


def image_size(path: Path) -> tuple[int, int]:
    """The upright width and height. No pixel is read."""
    with _opened(path) as image:
        return (image.height, image.width) if _orientation(image) in _QUARTER_TURNS else image.size


def open_image(path: Path, scale: float = 1) -> Image.Image:
    """The upright image in 8-bit RGB. A JPEG may come as small as `scale`, which is faster."""
    with _opened(path) as stored:
        image = _decoded(stored, scale, path.read_bytes)
        return image.copy() if image.readonly else image  # Pillow maps some files into RAM.


def decoded_image(content: bytes) -> Image.Image:
    try:
        return _decoded(Image.open(BytesIO(content)), 1, lambda: content)
    except (*_DAMAGED, Image.DecompressionBombError) as error:
        raise InputError("not an image") from error


def _decoded(stored: Image.Image, scale: float, content: Callable[[], bytes]) -> Image.Image:
    """A JPEG that lacks only its end marker is whole: nothing put after it changes a pixel."""
    size = math.ceil(scale * stored.width), math.ceil(scale * stored.height)

    def decoded(image: Image.Image) -> Image.Image:
        image.draft(None, size)
        return _upright_rgb(image)

    try:
        return decoded(stored)
    except OSError:
        if stored.format in ("JPEG", "MPO"):
            first, second = (decoded(Image.open(BytesIO(content() + end))) for end in _JPEG_ENDS)
            if first.tobytes() == second.tobytes():
                return first
        raise


def as_image(frame: object) -> Image.Image:
    """A `Frame` as an upright image in 8-bit RGB."""
    if isinstance(frame, str | PathLike):
        return open_image(Path(frame))
    if isinstance(frame, Image.Image):
        return _upright_rgb(frame)
    return Image.fromarray(as_array(frame))


def as_array(frame: object) -> NDArray[np.uint8]:
    """The same as an array. One that is given is not copied."""
    if isinstance(frame, str | PathLike | Image.Image):
        return np.asarray(as_image(frame))
    if not isinstance(frame, np.ndarray):
        raise InputError(f"a frame is an array, a PIL image or a path, not {type(frame).__name__}")
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
        raise InputError(
            f"a frame must be uint8 with the shape (height, width, 3), in RGB order, not "
            f"{frame.dtype} with the shape {frame.shape}"
        )
    return frame


def _orientation(image: Image.Image) -> int:
    """That is still to be applied. Pillow turns a TIFF itself. Damaged metadata counts as none."""
    if image.format == "TIFF":
        return 1
    if image.format == "PNG" and "exif" not in image.info:
        _find_late_exif(image)
    with suppress(*_DAMAGED, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # A PNG's own `getexif` would decode all of it.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    return 1


def _find_late_exif(png: Image.Image) -> None:
    """Some programs write it behind the pixels, which are stepped over here."""
    if not (file := getattr(png, "fp", None)):
        return
    file.seek(8)
    while len(head := file.read(8)) == 8 and head[4:] not in (b"eXIf", b"IEND"):
        file.seek(int.from_bytes(head[:4], "big") + 4, SEEK_CUR)
    if head[4:] == b"eXIf":
        png.info["exif"] = file.read(min(int.from_bytes(head[:4], "big"), 2**20))


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise InputError("floating-point pixels have no known range; save 8 or 16 bits")
    turn = _TURNS.get(_orientation(image))
    image.load()
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # or it would be turned again
    if image.mode.startswith("I"):  # deep grey, which `convert` would clip to white
        image = Image.fromarray(in_8_bits(np.asarray(image)))
    return image if image.mode == "RGB" else image.convert("RGB")


def in_8_bits(grey: NDArray[Any]) -> NDArray[np.uint8]:
    """A thermal camera uses a narrow band of its 16 bits, which is stretched over all greys.

    An image that was widened from 8 bits, or that uses most of the 16, keeps its greys.
    """
    if grey.min() < 0 or (lightest := grey.max()) >= 2**16:
        raise InputError("its pixels do not fit 16 bits, and have no known range; save 8 or 16")
    if lightest < 2**8:
        return grey.astype(np.uint8)
    low, high = np.quantile(grey, [_STRAY, 1 - _STRAY])
    if high - low >= 2**15 or not ((grey % 256).any() and (grey % 257).any()):
        return (grey >> 8).astype(np.uint8)
    span = max(high - low, 255)  # so that an empty belt's noise is not blown up
    return ((grey - (low + high - span) / 2) * (255 / span)).round().clip(0, 255).astype(np.uint8)

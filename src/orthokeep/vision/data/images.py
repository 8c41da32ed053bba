"""Finding and opening image files, as a viewer would show them."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath

Frame = NDArray[np.uint8] | Image.Image | StrPath

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_QUARTER_TURNS = {5, 6, 7, 8}  # the EXIF orientations that swap width and height


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort so that frame9 comes before frame10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def files_in(folder: Path, suffixes: set[str] = SUFFIXES, *, deep: bool = False) -> list[Path]:
    """The files with one of `suffixes` in any letter case, without hidden ones."""
    return in_natural_order(
        path
        for path in folder.glob("**/*" if deep else "*")
        if path.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such image") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: not an image") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot read the image: {error}") from error


def image_size(path: Path) -> tuple[int, int]:
    """The upright width and height."""
    with _opened(path) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def open_image(path: Path, scale: float = 1) -> Image.Image:
    """The upright image in 8-bit RGB. A JPEG may come as small as `scale`, which is faster."""
    with _opened(path) as stored:
        stored.draft(None, (math.ceil(scale * stored.width), math.ceil(scale * stored.height)))
        return _upright_rgb(stored).copy()  # which outlives the file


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


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise InputError("floating-point pixels have no known range; save 8 or 16 bits")
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")

"""Annotated images."""

import colorsys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from anyascii import anyascii
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from orthokeep.errors import printable, warn
from orthokeep.vision.data.boxes import Detections

# Light enough for black text.
_PALETTE = ["#ffd23f", "#3bceac", "#ff8fa3", "#6cc5ff", "#c9a0ff", "#ff9f45", "#a3e635", "#e0e0e0"]
_GOLDEN = (5**0.5 - 1) / 2  # Steps of this round the circle of hues stay far from all earlier ones.
_LIGHTNESSES = (0.62, 0.85, 0.73)


def annotated(image: Image.Image, found: Detections, notes: Sequence[str] = ()) -> Image.Image:
    """Each box has its class, and its note or else its score."""
    notes = notes or [f"{score:.2f}" for score in found.scores]
    unit, scene = max(*image.size, 400) / 400, image.copy()
    font_size, padding = max(round(7 * unit), 11), round(1.5 * unit)
    draw, names = ImageDraw.Draw(scene), found.names
    order = np.argsort(found.scores)  # The surest is drawn last, so that nothing covers its label.
    for one in order:
        colour = colour_of(int(found.classes[one]))
        draw.rectangle(found.boxes[one].tolist(), outline=colour, width=max(round(unit), 2))
    for one in order:
        name, file = _drawable(names[one])
        text, font = f"{name} {notes[one]}", _font(file, font_size)
        width, height = font.getlength(text) + 2 * padding, 1.2 * font_size + 2 * padding
        # A label stands on its box, and moves in where the image ends.
        x, y = found.boxes[one, :2].tolist()
        x, y = max(min(x, image.width - width), 0), max(y - height, 0)
        draw.rectangle((x, y, x + width, y + height), colour_of(int(found.classes[one])))
        draw.text((x + padding, y + padding + 0.95 * font_size), text, "black", font, anchor="ls")
    return scene


def with_legend(image: Image.Image, totals: Mapping[str, int]) -> Image.Image:
    """In place. `totals` has every class in order, and those above zero are listed."""
    draw, size, top = ImageDraw.Draw(image), max(round(max(image.size) / 40), 11), 0
    for class_id, (name, total) in enumerate(totals.items()):
        if total:
            shown, file = _drawable(name)
            text, font = f" {shown}: {total:,} ", _font(file, size)
            draw.rectangle((0, top, font.getlength(text), top + 1.4 * size), "black")
            draw.text((0, top + 1.05 * size), text, colour_of(class_id), font, anchor="ls")
            top += round(1.4 * size)
    return image


def colour_of(class_id: int) -> str:
    if class_id < len(_PALETTE):
        return _PALETTE[class_id]
    rgb = colorsys.hls_to_rgb(class_id * _GOLDEN % 1, _LIGHTNESSES[class_id % 3], 1)
    return "#" + bytes(round(255 * part) for part in rgb).hex()


@cache
def _drawable(name: str) -> tuple[str, str]:
    """The name, and the file of a font that has all its letters. Or else it is spelled in Latin."""
    name, usual = printable(name), font_manager.findfont("DejaVu Sans")
    text = f"{name} 0."
    if _has_all(usual, text):
        return name, usual
    if file := next((one for one in _system_fonts() if _has_all(one, text)), None):
        return name, file
    warn(
        f"no installed font can draw {name}, so it is drawn as {anyascii(name)}; install one, such "
        "as Debian's fonts-noto"
    )
    return anyascii(name), usual


@cache
def _system_fonts() -> list[str]:
    """The plainest first."""

    def fanciness(file: str) -> tuple[bool, bool, str]:
        stem = Path(file).stem.lower()
        return "regular" not in stem, "sans" not in stem, stem

    return sorted(font_manager.findSystemFonts(), key=fanciness)


def _has_all(file: str, text: str) -> bool:
    with suppress(OSError, RuntimeError):
        font = FT2Font(file)
        return font.scalable and all(font.get_char_index(ord(letter)) for letter in text)
    return False


@lru_cache(16)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)

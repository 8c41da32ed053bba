"""A contact sheet: small pictures of a group's objects, side by side."""

from collections.abc import Iterable, Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

MOST = 40
_ACROSS, _SIDE, _GAP, _CAPTION = 8, 150, 6, 18  # the last three in pixels
_MARGIN = 0.2  # of a box's longer side
_OUTLINE, _GROUND, _INK = "#ffd23f", "#151b19", "#c9d2ce"


def contact_sheet(objects: Iterable[tuple[Image.Image, Sequence[float]]]) -> Image.Image:
    """Each is a frame and a box in it. They are numbered from 1."""
    tiles, (width, height) = [_tile(*one) for one in objects], (_SIDE + _GAP, _SIDE + _CAPTION)
    size = min(len(tiles), _ACROSS) * width + _GAP, -(-len(tiles) // _ACROSS) * height + _GAP
    sheet, font = Image.new("RGB", size, _GROUND), ImageFont.load_default(12)
    for number, tile in enumerate(tiles):
        x, y = number % _ACROSS * width + _GAP, number // _ACROSS * height + _GAP
        sheet.paste(tile, (x, y))
        ImageDraw.Draw(sheet).text((x, y + _SIDE + 1), str(number + 1), _INK, font)
    return sheet


def _tile(frame: Image.Image, box: Sequence[float]) -> Image.Image:
    x0, y0, x1, y1 = box
    margin = _MARGIN * max(x1 - x0, y1 - y0)
    left, top = max(x0 - margin, 0), max(y0 - margin, 0)
    right, bottom = min(x1 + margin, frame.width), min(y1 + margin, frame.height)
    scale = _SIDE / max(right - left, bottom - top)
    size = max(round(scale * (right - left)), 1), max(round(scale * (bottom - top)), 1)
    tile = frame.resize(size, box=(left, top, right, bottom))
    outline = [scale * side for side in (x0 - left, y0 - top, x1 - left, y1 - top)]
    ImageDraw.Draw(tile).rectangle(outline, outline=_OUTLINE, width=2)
    return ImageOps.pad(tile, (_SIDE, _SIDE), color=_GROUND)

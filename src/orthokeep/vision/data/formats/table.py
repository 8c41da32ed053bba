"""A CSV file with a row for each box, as Roboflow, VoTT and makesense write it."""

from pathlib import Path

from orthokeep.errors import InputError
from orthokeep.io.tables import Row, Table, read_table
from orthokeep.vision.data.formats.kinds import CORNER_AND_SIZE, CORNERS, column_named
from orthokeep.vision.data.formats.lookup import Listed
from orthokeep.vision.data.sample import Label


def parse(path: Path) -> list[Listed]:
    """A row with only the image's name says that it shows no object."""
    table, images = read_table(path, ["image", "class"], column_named), dict[str, Listed]()
    columns = next((one for one in (CORNERS, CORNER_AND_SIZE) if {*one} <= {*table.columns}), None)
    if not columns:
        raise InputError(f"{path}: needs the columns {', '.join(CORNERS)}")
    for row in table.rows:
        name = table.text(row, "image")
        image = images.setdefault(name, Listed([name], _size(table, row)))
        if any(row.cells.get(column) for column in ("class", *columns)):
            x, y, a, b = (table.number(row, column) for column in columns)
            box = (x, y, a, b) if columns == CORNERS else (x, y, x + a, y + b)
            image.objects.append(Label(table.text(row, "class"), box, f"{path}: line {row.line}"))
    return [*images.values()]


def _size(table: Table, row: Row) -> tuple[float, float] | None:
    """A plain `width` and `height` are the image's in most files, and the box's in some."""
    for sides in (("image_width", "image_height"), ("width", "height")):
        if all(row.cells.get(side) for side in sides):
            width, height = (table.number(row, side) for side in sides)
            if all(row.cells.get(corner) for corner in CORNERS):
                x0, y0, x1, y1 = (table.number(row, corner) for corner in CORNERS)
                if abs(x1 - x0 - width) <= 1 and abs(y1 - y0 - height) <= 1:
                    return None
            return width, height
    return None

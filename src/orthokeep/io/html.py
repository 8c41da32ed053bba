"""What the HTML reports share. A page is one file, with each picture as a data URL."""

import base64
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from orthokeep.io.files import write_text


def templates(package: str) -> Environment:
    """The templates in that package's folder. They can include this folder's style sheet."""
    loader = ChoiceLoader([PackageLoader(one, ".") for one in (package, __package__)])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined)


def write_page(path: Path, package: str, template: str, **values: object) -> None:
    write_text(path, templates(package).get_template(template).render(values))


class Drawing:
    def __init__(self, size: tuple[float, float]) -> None:
        self.figure = Figure(figsize=size, layout="constrained")
        self.axes: Axes = self.figure.subplots()

    def url(self) -> str:
        svg = BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # The browser draws it.
            self.figure.savefig(svg, format="svg", metadata={"Date": None})
        return data_url("image/svg+xml", svg.getvalue())


@contextmanager
def style() -> Iterator[None]:
    """Figures are drawn inside this."""
    with rc_context(
        {
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
            "text.parse_math": False,  # a class may have $ in its name
            "svg.fonttype": "none",  # the browser has fonts for every script
            "svg.hashsalt": "",
        }
    ):
        yield


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def photo(image: Image.Image) -> str:
    jpeg = BytesIO()
    image.save(jpeg, "JPEG", quality=82)
    return data_url("image/jpeg", jpeg.getvalue())

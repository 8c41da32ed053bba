"""Figures for the HTML reports."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orthokeep.io.html import data_url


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

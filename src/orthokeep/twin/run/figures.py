"""The figures of a twin's report, each as a data URL."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, DateFormatter, date2num
from numpy.typing import NDArray

from orthokeep.io.figures import Drawing
from orthokeep.plant.description import KG_PER_SECOND
from orthokeep.twin.run.logbook import Logbook, Series

T = TypeVar("T")

_GREEN, _RED = "#0b6e4f", "#d1495b"
_SIZE = (3.8, 2.3)
_MOST_POINTS = 400
_SHORT = 180  # seconds


def flow(book: Logbook, node: str, material: str | None = None) -> str:
    """The total, or one material's."""
    statuses = _thinned([s for s in book.estimates(node) if material in (None, *s.flows)])
    drawing = _drawing(
        book, f"{node}: {material}" if material else node, unit := book.layout.twin.unit
    )
    times = _times(book, [status.time for status in statuses])
    bands = [status.flows[material] if material else status.total for status in statuses]
    mean, deviation = np.array(bands).reshape(-1, 2).T / KG_PER_SECOND[unit]
    breaks = np.searchsorted(times, _times(book, [start for start, _ in book.gaps()]))
    at, mean, deviation = (np.insert(one, breaks, np.nan) for one in (times, mean, deviation))
    band = mean - 1.96 * deviation, mean + 1.96 * deviation
    drawing.axes.fill_between(at, *band, color=_GREEN, alpha=0.2, lw=0)
    drawing.axes.plot(at, mean, color=_GREEN, lw=0.8)
    if book.truth:
        true = [book.true_flows(status) for status in statuses]
        values = [one.get(material, 0) if material else sum(one.values()) for one in true]
        drawing.axes.plot(times, np.divide(values, KG_PER_SECOND[unit]), ".", color="black", ms=1.5)
    drawing.axes.set_ylim(bottom=0)
    return drawing.url()


def line(book: Logbook, series: Series, title: str) -> str:
    drawing = _drawing(book, title, "")
    times, values = zip(*_thinned(series), strict=True)
    drawing.axes.plot(_times(book, times), values, color=_GREEN, lw=1.2)
    return drawing.url()


def gain(book: Logbook, node: str) -> str:
    statuses = _thinned(book.advised(node))
    drawing = _drawing(book, f"{node}.scale", "% too much")
    times = _times(book, [status.period * book.step for status in statuses])
    mean, deviation = 100 * np.array([status.gain for status in statuses]).T
    band = mean - 100 - 1.96 * deviation, mean - 100 + 1.96 * deviation
    colour = _RED if "scale" in statuses[-1].flagged else _GREEN
    drawing.axes.fill_between(times, *band, color=colour, alpha=0.2, lw=0)
    drawing.axes.plot(times, mean - 100, color=colour, lw=1.2)
    drawing.axes.set_ylim(min(band[0].min(), -20), max(band[1].max(), 20))
    return drawing.url()


def residuals(book: Logbook) -> list[str]:
    series = defaultdict[str, list[tuple[float, float, bool]]](list)
    for status in (status for node in book.statuses for status in _thinned(book.estimates(node))):
        for name, (residual, deviation) in status.residuals.items():
            point = status.time, residual / deviation, name in status.flagged
            series[f"{status.node}.{name}"].append(point)
    urls = []
    for name, points in series.items():
        drawing = _drawing(book, name, "deviations")
        drawing.axes.axhspan(-2, 2, color=_GREEN, alpha=0.1, lw=0)
        for flagged, colour in ((False, _GREEN), (True, _RED)):
            own = np.array([one[:2] for one in points if one[2] == flagged]).reshape(-1, 2)
            drawing.axes.plot(_times(book, own[:, 0].tolist()), own[:, 1], ".", color=colour, ms=2)
        urls.append(drawing.url())
    return urls


def _drawing(book: Logbook, title: str, unit: str) -> Drawing:
    drawing = Drawing(_SIZE)
    axes: Axes = drawing.axes
    axes.set(xlabel="seconds" if book.clock.origin is None else "", ylabel=unit)
    if book.clock.origin is not None:
        axes.xaxis.set_major_locator(AutoDateLocator(book.clock.zone, minticks=2, maxticks=6))
        seconds = ":%S" * (book.end - book.start < _SHORT)
        axes.xaxis.set_major_formatter(DateFormatter(f"%H:%M{seconds}", book.clock.zone))
    axes.set_title(title, loc="left", size=9, weight="bold")
    for gap in book.gaps()[:_MOST_POINTS]:
        axes.axvspan(*_times(book, gap), color="0.9", lw=0, zorder=0)
    for time, _, event in book.logged:
        if event.kind == "learned":
            axes.axvline(_times(book, [time])[0], color="#2e86ab", lw=0.8, ls="--")
    return drawing


def _times(book: Logbook, seconds: Sequence[float]) -> NDArray[np.float64]:
    dated = book.clock.origin is not None
    return np.array(date2num([*map(book.clock.at, seconds)]) if dated else seconds, np.float64)


def _thinned(values: Sequence[T]) -> Sequence[T]:
    """With the last."""
    return values[::-1][:: len(values) // _MOST_POINTS + 1][::-1]

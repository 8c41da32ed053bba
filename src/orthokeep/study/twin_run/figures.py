"""The figures of a twin's report, each as a data URL."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes

from orthokeep.io.figures import Drawing
from orthokeep.plant.layout import describe
from orthokeep.study.twin_run.logbook import Logbook, Series
from orthokeep.twin.messages import Status
from orthokeep.twin.topology import Topology

_GREEN, _GREY, _RED = "#0b6e4f", "#55615c", "#d1495b"
_SIZE = (3.8, 2.3)
_MOST_POINTS = 400


def diagram(book: Logbook) -> str:
    """Left to right, with each node level with the middle of those that it leads to."""
    topology, rows = Topology(describe(book.layout)), dict[str, float]()
    free = iter(range(len(book.layout.nodes)))

    def place(name: str) -> float:
        targets = [edge.target for edge in topology.exits[name] if edge not in topology.returns]
        own = [place(target) for target in targets if target not in rows]
        rows[name] = fmean(own) if own else next(free)
        return rows[name]

    for name in book.layout.nodes:
        if not topology.inlets[name]:
            place(name)
    drawing = Drawing((2.2 * (topology.depth + 1), 0.72 * (max(rows.values()) + 1.4)))
    axes, boxes = drawing.axes, {}
    axes.set(xlim=(-0.5, topology.depth + 0.5), ylim=(max(rows.values()) + 0.6, -0.6))
    axes.set_axis_off()
    for name, node in book.layout.nodes.items():
        flow = fmean([status.total[0] for status in book.estimates(name)] or [0])
        sensors = [key for key in ("scale", "camera") if getattr(node, key, None)]
        flagged = any(status.flagged for status in book.statuses[name][-1:])
        style = {"boxstyle": "round,pad=0.4", "fc": "#eaf5ef", "ec": _RED if flagged else _GREEN}
        text = f"{name}\n{', '.join([f'{max(flow, 0):.3f} kg/s', *sensors])}"
        at = topology.depths[name], rows[name]
        boxes[name] = axes.text(*at, text, ha="center", va="center", bbox=style, size=8)
    for edge in (edge for own in topology.exits.values() for edge in own):
        back = edge in topology.returns
        bend = 0.3 if back or topology.depths[edge.target] > topology.depths[edge.source] + 1 else 0
        axes.annotate(
            "",
            (0.5, 1) if back else (0, 0.5),
            (0.5, 1) if back else (1, 0.5),
            boxes[edge.target],
            boxes[edge.source],
            {"arrowstyle": "->", "color": _GREY, "shrinkA": 5, "shrinkB": 5}
            | {"connectionstyle": f"arc3,rad={bend}"},
        )
    return drawing.url()


def flow(book: Logbook, node: str, material: str | None = None) -> str:
    """The total, or one material's."""
    statuses = _thinned([s for s in book.estimates(node) if material in (None, *s.flows)])
    drawing = _drawing(book, f"{node}: {material}" if material else node, "kg/s")
    times = [status.time for status in statuses]
    bands = [status.flows[material] if material else status.total for status in statuses]
    mean, deviation = np.array(bands).reshape(-1, 2).T
    band = mean - 1.96 * deviation, mean + 1.96 * deviation
    drawing.axes.fill_between(times, *band, color=_GREEN, alpha=0.2, lw=0)
    drawing.axes.plot(times, mean, color=_GREEN, lw=0.8)
    if book.truth:
        true = [book.true_flows(status) for status in statuses]
        values = [one.get(material, 0) if material else sum(one.values()) for one in true]
        drawing.axes.plot(times, values, ".", color="black", ms=1.5)
    drawing.axes.set_ylim(bottom=0)
    return drawing.url()


def line(book: Logbook, series: Series, title: str) -> str:
    drawing = _drawing(book, title, "")
    drawing.axes.plot(*zip(*series, strict=True), color=_GREEN, lw=1.2)
    return drawing.url()


def residuals(book: Logbook) -> list[str]:
    series = defaultdict[str, list[tuple[float, float, bool]]](list)
    for status in (status for node in book.statuses for status in book.estimates(node)):
        for name, (residual, deviation) in status.residuals.items():
            point = status.time, residual / deviation, name in status.flagged
            series[f"{status.node}.{name}"].append(point)
    urls = []
    for name, points in series.items():
        drawing = _drawing(book, name, "deviations")
        drawing.axes.axhspan(-2, 2, color=_GREEN, alpha=0.1, lw=0)
        for flagged, colour in ((False, _GREEN), (True, _RED)):
            own = np.array([one[:2] for one in points if one[2] == flagged]).reshape(-1, 2)
            drawing.axes.plot(*own.T, ".", color=colour, ms=2)
        urls.append(drawing.url())
    return urls


def _drawing(book: Logbook, title: str, unit: str) -> Drawing:
    drawing = Drawing(_SIZE)
    axes: Axes = drawing.axes
    axes.set(xlabel="seconds", ylabel=unit)
    axes.set_title(title, loc="left", size=9, weight="bold")
    for time, _, event in book.events():
        if event.kind == "learned":
            axes.axvline(time, color="#2e86ab", lw=0.8, ls="--")
    return drawing


def _thinned(statuses: Sequence[Status]) -> Sequence[Status]:
    return statuses[:: len(statuses) // _MOST_POINTS + 1]

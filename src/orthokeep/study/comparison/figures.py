"""The report's figures, each as a data URL."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from matplotlib import colormaps

from orthokeep.io.figures import Drawing
from orthokeep.study.comparison import catalogue
from orthokeep.study.comparison.results import MethodResult
from orthokeep.study.comparison.runs import Point
from orthokeep.vision.scoring import Confusion

Methods = Mapping[str, MethodResult]

_PALETTE = (
    "#0b6e4f #d1495b #edae49 #7b5ea7 #2e86ab #a0522d "
    "#e377c2 #777777 #9acd32 #17becf #1f3a93 #b8860b"
)
_COLOURS = dict(zip(catalogue.ALL, [*_PALETTE.split(), *["#222222"] * 99], strict=False))


def f1_curves(methods: Methods, value: Callable[[Point], float], label: str) -> str:
    drawing = Drawing((4.0, 3.7))
    for name, one in methods.items():
        xs, ys = [point["images"] for point in one["curve"]], [*map(value, one["curve"])]
        if name == "retrain":
            drawing.axes.axhline(ys[-1], color=_COLOURS[name], ls="--", lw=1, label=name)
        else:
            width = 2.4 if name == "auto" else 1.3
            drawing.axes.plot(xs, ys, color=_COLOURS[name], lw=width, label=name)
    drawing.axes.set(xlabel="images learned", ylabel=label)
    drawing.axes.locator_params("x", integer=True)
    drawing.axes.grid(axis="y", alpha=0.25)
    drawing.figure.legend(loc="outside lower center", ncols=3)
    return drawing.url()


def class_curves(curve: Sequence[Point], key: Literal["precision", "recall"], new: str) -> str:
    drawing = Drawing((3.6, 3.1))
    names, xs = list(curve[-1]["classes"]), [point["images"] for point in curve]
    colours = colormaps["tab10" if len(names) <= 10 else "tab20"]
    lines = [
        drawing.axes.plot(
            xs,
            [point["classes"][name][key] for point in curve],
            color=colours(index % colours.N),
            lw=2.4 if name == new else 1.2,
        )[0]
        for index, name in enumerate(names)
    ]
    drawing.axes.set(xlabel="images learned", ylabel=key, ylim=(-0.02, 1.02))
    drawing.axes.locator_params("x", integer=True)
    drawing.axes.grid(axis="y", alpha=0.25)
    drawing.figure.legend(lines, names, loc="outside lower center", ncols=3, fontsize=8)
    return drawing.url()


def confusion_matrix(confusion: Confusion) -> str:
    labels, counts = confusion["labels"], np.array(confusion["counts"])
    side = max(3.6, 1.2 + 0.38 * len(labels))
    drawing = Drawing((side, side - 0.2))
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    drawing.axes.pcolormesh(shares, cmap="Greens", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "black"
        drawing.axes.text(
            column + 0.5, row + 0.5, count, ha="center", va="center", c=colour, size=8
        )
    middles = np.arange(len(labels)) + 0.5
    drawing.axes.set_xticks(middles, labels, rotation=40, ha="right")
    drawing.axes.set_yticks(middles, labels)
    drawing.axes.set(xlabel="detected", ylabel="truth", ylim=(len(labels), 0))
    return drawing.url()


def trade_off(methods: Methods) -> str:
    drawing = Drawing((4.8, 3.7))
    for (name, one), marker in zip(methods.items(), "osD^vP<X>ph*d" * 9, strict=False):
        if one["plasticity"] is not None:
            point = one["stability"], one["plasticity"]
            drawing.axes.scatter(*point, 60, _COLOURS[name], marker=marker, alpha=0.85, label=name)
    drawing.axes.set(xlabel="stability", ylabel="plasticity")
    drawing.axes.locator_params("x", nbins=5)
    drawing.axes.grid(alpha=0.25)
    drawing.figure.legend(loc="outside lower center", ncols=4)
    return drawing.url()


def bars(values: Mapping[str, float], label: str, spell: Callable[[float], str]) -> str:
    drawing = Drawing((3.6, 0.9 + 0.27 * len(values)))
    drawn = drawing.axes.barh([*values], [*values.values()], color=[_COLOURS[n] for n in values])
    drawing.axes.bar_label(drawn, [*map(spell, values.values())], padding=3)
    drawing.axes.set(xlabel=label, xticks=[], xlim=(0, 1.3 * max(values.values()) or 1))
    drawing.axes.invert_yaxis()
    return drawing.url()

"""The page of `evaluate --report`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray

from orthokeep.errors import printable
from orthokeep.io.figures import Drawing, style
from orthokeep.io.html import write_page
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.review.report.photos import worst_photos
from orthokeep.vision.review.verdict import tone_of
from orthokeep.vision.scoring import ERRORS, RECALLS, ClassScores, Confusion, Evaluation, Scorer

_MOST_CURVES, _MOST_IN_MATRIX, _MOST_ROWS = 10, 16, 100  # classes, of which the weakest are shown
_LONGEST_NAME = 18


def write_report(
    path: Path, adapter: Predictor, scorer: Scorer, scores: Evaluation, title: str
) -> None:
    thresholds, has_boxes = adapter.thresholds(), adapter.traits.has_boxes
    samples = [one.only(scorer.shared) for one in scorer.samples] if has_boxes else scorer.samples
    found = [Detections(one.boxes, one.classes, one.scores) for one in scorer.images]
    judged, curves = (
        Scorer(scorer.labels, samples, found).judged(thresholds),
        scorer.precision_curves(),
    )
    weakest = sorted(scorer.shared, key=lambda name: scores["classes"][name]["f1"])
    with style():
        curves_url = _curves({n: curves[n] for n in weakest[:_MOST_CURVES]}, scores["classes"])
        matrix_url = _matrix(
            scores["confusion"], [*weakest, *scores["unknown_classes"]][:_MOST_IN_MATRIX]
        )
    errors = sum((one.error_counts() for one in judged), Counter[str]())
    write_page(
        path,
        __package__,
        "evaluation.html.jinja",
        title=title,
        scores=scores,
        tone=tone_of(scores["f1"]),
        has_boxes=has_boxes,
        images=len(judged),
        objects=Counter(name for sample in scorer.samples for name in sample.names),
        weakest=weakest,
        most={"rows": _MOST_ROWS, "curves": _MOST_CURVES, "matrix": _MOST_IN_MATRIX},
        thresholds=thresholds,
        precisions={name: float(curve.mean()) for name, curve in curves.items()},
        curves=curves_url,
        matrix=matrix_url,
        errors={kind: errors[kind] for kind in ERRORS},
        photos=worst_photos(samples, judged, has_boxes=has_boxes),
    )


def _curves(curves: Mapping[str, NDArray[np.float64]], scores: Mapping[str, ClassScores]) -> str:
    drawing, lines = Drawing((5, 4.6)), []
    for name, curve in curves.items():
        lines += drawing.axes.plot(RECALLS, curve)
        own = scores[name]
        drawing.axes.plot(own["recall"], own["precision"], "o", color=lines[-1].get_color())
    drawing.axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))
    drawing.figure.legend(lines, [*map(_short, curves)], loc="outside lower center", ncols=3)
    return drawing.url()


def _matrix(confusion: Confusion, names: Sequence[str]) -> str:
    """Of these classes, and of those that they are most often taken for."""
    labels, counts = confusion["labels"], np.array(confusion["counts"])
    own = [labels.index(name) for name in names]
    said = counts[own, :-1].sum(0) + counts[-1, :-1]
    others = [n for n in np.argsort(-said).tolist() if said[n] and n not in own]
    shown = sorted(own + others[: _MOST_IN_MATRIX // 4])
    shown += [len(labels) - 1] * bool(counts[-1].any() or counts[:, -1].any())
    shares = (counts / counts.sum(1, keepdims=True).clip(1))[np.ix_(shown, shown)]
    drawing, ticks = Drawing((5, 4.6)), [_short(labels[n]) for n in shown]
    edges = np.arange(len(shown) + 1) - 0.5
    drawing.axes.pcolormesh(edges, edges, shares, cmap=colormaps["Greens"], vmin=0, vmax=1)
    size = 9 if len(shown) <= 10 else 6
    for (row, column), count in np.ndenumerate(counts[np.ix_(shown, shown)]):
        if count:
            colour = "white" if shares[row, column] > 0.6 else "black"
            drawing.axes.text(
                column, row, str(count), ha="center", va="center", c=colour, size=size
            )
    drawing.axes.set_xticks(range(len(shown)), ticks, rotation=40, ha="right", size=size)
    drawing.axes.set_yticks(range(len(shown)), ticks, size=size)
    drawing.axes.set(xlabel="detected as", ylabel="truth")
    drawing.axes.invert_yaxis()
    return drawing.url()


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"

"""What a lesson costs each old class, as a drop in its F1.

It is measured on the frames at hand. Those may show few objects of a class, or only the ones that
the labels have renamed. So they are joined by a dozen objects whose fate is estimated.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.core.memory.confusions import likely_confusions
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import library_names
from orthokeep.vision.models.protocols import Predictor, Solvable, names_every_object
from orthokeep.vision.review.changes import Outcome

_IMAGINED = 12  # objects of each class
_FALSE = 0.5  # the share of a class's new detections that count as false, if no label says so
_CREDIT = 0.4  # for a mistake that is mended in the lesson's own frames, and may not be in others
_LEAST_ACCURACY = 0.6  # of the old head on made-up objects, or they are nothing like real ones
_SHARED = 0.35  # of a class's objects, which go to an output with the same mean
_CERTAIN = 0.6  # as a certainty, which few false detections reach
_FOLLOWING = 0.7  # the share of a class that is lost, if the labels overrule it on real objects
_DOUBT = 20  # such detections, from which that is as likely as not


def f1_drops(
    old: Model,
    new: Predictor,
    outcomes: Iterable[Outcome],
    absent: Collection[str] = (),
    twinned: Collection[str] = (),
) -> dict[str, float]:
    """The old model's sure detections stand for the truth, unless the labels say otherwise.

    A model is seldom certain and wrong, though. So where no class statistics can decide, a class is
    likely to suffer as far as the labels overrule it there. What the user has called false in so
    many words is believed. Of the `twinned` classes, real objects seem to have other labels.
    """
    likely = _likely_losses(old, new)
    likely |= {name: max(likely[name], _SHARED) for name in twinned if name in likely}
    # A softmax is certain of whatever it is shown.
    wary = not likely and not names_every_object(new)
    counts = defaultdict[str, Counter[str]](Counter)
    for kind, name, sample, _, other, asked, certainty in outcomes:
        own = counts[name]
        if not asked:
            own[kind] += 1
            own["beside labels"] += kind != "new" and bool(sample.names or sample.refuted)
        elif kind == "new":
            own["found"] += not other
        elif wary and certainty >= _CERTAIN and name not in absent and not sample.refuted:
            own["overruled"] += 1
        elif kind != "kept":
            own["corrected"] += 1
    for name, own in counts.items() if wary else ():
        likely[name] = _FOLLOWING * own["overruled"] / (own["overruled"] + own["kept"] + _DOUBT)
    return {name: _drop(counts[name], likely.get(name, 0)) for name in sorted({*counts, *likely})}


def _drop(counts: Mapping[str, float], likely_loss: float) -> float:
    """What the labels call false counts only as far as real objects were there to compare."""
    lost = counts["lost"] + counts["renamed"]
    measured = counts["kept"] + lost
    compared = counts["beside labels"]
    false = _CREDIT * measured * min(counts["corrected"], compared) / max(compared, 1)
    right = measured + _IMAGINED
    real = right + min(_CREDIT * counts["found"], lost)
    after = real - lost - _IMAGINED * likely_loss
    return 2 * right / (real + right + false) - 2 * after / (real + after + _FALSE * counts["new"])


def _likely_losses(old: Model, new: Predictor) -> dict[str, float]:
    """The share of each class's made-up objects that no longer get its name."""
    was, now, statistics = old.adapter, new, old.statistics_of_every_class
    if not (statistics and isinstance(was, Solvable) and isinstance(now, Solvable)):
        return {}
    before, after = likely_confusions(statistics, was.head(), now.head())
    if before.diagonal()[statistics.counts > 0].mean() < _LEAST_ACCURACY:
        return {}
    names = library_names(was.classes)

    def right(name: str, confusion: Floats, outputs: Sequence[str]) -> float:
        rows, columns = (np.array(own) == name for own in (names, library_names(outputs)))
        return float(statistics.counts[rows] @ confusion[rows][:, columns].sum(1))

    return {
        name: max(1 - right(name, after, now.classes) / found, 0)
        for name in old.classes
        if (found := right(name, before, was.classes))
    }

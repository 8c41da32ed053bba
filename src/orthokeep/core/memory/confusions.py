"""How a change in a classifier's weights affects the old classes, judged by their statistics."""

from collections.abc import Callable

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.core.memory.statistics import Head, Statistics

_IMAGINED = 1000  # objects of each class
_RIVALS = 16  # the outputs nearest to a class, among which its objects are shared out
_SPREADS = (2.0, 1.8, 1.6, 1.4, 1.2, 1.1, 1.0)
_USUAL_ACCURACY = 0.95


def likely_confusions(statistics: Statistics, before: Head, after: Head) -> tuple[Floats, Floats]:
    """For each layer, (old classes, its outputs): how it shares out each old class's objects.

    The objects are drawn from the classes' Gaussians. Real ones stray further than that, so the
    draws are spread, up to twofold, until `before` is about as often wrong as a real classifier.
    """
    offsets, seen = statistics.sample_offsets(_IMAGINED), statistics.counts > 0

    def confusion_under(head: Head) -> Callable[[float], Floats]:
        centres = head(statistics.means.astype(np.float32))
        rivals = np.argsort(-centres)[:, :_RIVALS]
        near = np.take_along_axis(centres, rivals, 1)
        scatter = head.weight[:, : statistics.size] @ offsets.T  # (outputs, objects)

        def confusion(spread: float) -> Floats:
            said = (
                own[(logits[:, None] + spread * scatter[own]).argmax(0)]
                for own, logits in zip(rivals, near, strict=True)
            )
            counts = np.array([np.bincount(own, minlength=len(head.bias)) for own in said])
            return counts * seen[:, None] / _IMAGINED

        return confusion

    old = confusion_under(before)
    usual = (one for one in _SPREADS if old(one).diagonal()[seen].mean() >= _USUAL_ACCURACY)
    spread = next(usual, _SPREADS[-1])
    return old(spread), confusion_under(after)(spread)

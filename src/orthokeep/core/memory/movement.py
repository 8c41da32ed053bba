"""How far a change of weights moves a model on its old data, judged by the memory alone."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean

import numpy as np

from orthokeep.arrays import Floats, double, library_of
from orthokeep.core.memory.memory import Memory, header_of, states_of
from orthokeep.core.memory.statistics import Head, Statistics

_LARGE = 1e7  # times α. Then I − P is AAᵀ/α, whatever the method.
_IMAGINED = 1000  # objects of each class
_RIVALS = 16  # the outputs nearest to a class, among which its objects are shared out
_SPREADS = (2.0, 1.8, 1.6, 1.4, 1.2, 1.1, 1.0)
_USUAL_ACCURACY = 0.95


def movement(memory: Memory, before: Mapping[str, Floats], after: Mapping[str, Floats]) -> float:
    """The change in a layer's outputs on the old data, as a share of those outputs.

    It is the root mean square over the layers whose parameters are in `before`. New rows are left
    out.
    """
    header, shares = header_of(memory), []
    settings = header.settings
    settings = settings.model_copy(update={"alpha": _LARGE * settings.shift, "omega": 0.0})
    for name, stored in states_of(memory).items():
        layer = header.layers[name]
        if not before.keys() >= layer.parameters.keys():
            continue
        state = type(stored)(**{key: double(t) for key, t in stored.to("cpu").tensors().items()})
        like_state = library_of(state.like).asarray
        old, new = (
            layer.join(
                {k: like_state(double(own[k][: shape[0]])) for k, shape in layer.parameters.items()}
            )
            for own in (before, after)
        )
        change, size = (
            float((m * (m - state.project(m, settings))).sum()) for m in (new - old, old)
        )
        if size > 0:
            shares.append(max(change, 0) / size)
    return math.sqrt(fmean(shares)) if shares else 0.0


def likely_confusions(statistics: Statistics, before: Head, after: Head) -> tuple[Floats, Floats]:
    """For each layer, (old classes, its outputs): how it shares out each old class's objects.

    The objects are drawn from the classes' Gaussians. Real ones stray further than that, so the
    draws are spread, up to twofold, until `before` is about as often wrong as a real classifier.
    """
    offsets, seen = statistics.imagine(_IMAGINED), statistics.counts > 0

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

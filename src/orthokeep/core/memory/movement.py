"""How far a change of weights moves a model on its old data, judged by the memory alone."""

import math
from collections.abc import Mapping
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.core.memory.memory import Memory, header_of, states_of
from orthokeep.core.memory.statistics import Statistics

_LARGE = 1e7  # times α. Then I − P is AAᵀ/α, whatever the method.
_IMAGINED = 1000  # objects of each class
_SPREADS = (2.0, 1.8, 1.6, 1.4, 1.2, 1.1, 1.0)
_USUAL_ACCURACY = 0.95


@torch.no_grad()
def movement(memory: Memory, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> float:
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
        state = type(stored)(**{key: t.cpu().double() for key, t in stored.tensors().items()})
        old, new = (
            layer.join(
                {k: own[k][: shape[0]].cpu().double() for k, shape in layer.parameters.items()}
            )
            for own in (before, after)
        )
        change, size = (
            float((m * (m - state.project(m, settings))).sum()) for m in (new - old, old)
        )
        if size > 0:
            shares.append(max(change, 0) / size)
    return math.sqrt(fmean(shares)) if shares else 0.0


@torch.no_grad()
def likely_loss(statistics: Statistics, before: torch.nn.Linear, after: torch.nn.Linear) -> float:
    """The share of old objects that `after` misnames, less the share that `before` does.

    The objects are drawn from the classes' Gaussians. Real ones stray further than that, so the
    draws are spread, up to twofold, until `before` is about as often wrong as a real classifier.
    """
    offsets, classes = statistics.imagine(_IMAGINED), statistics.counts.nonzero()[:, 0]

    def accuracy(layer: torch.nn.Linear, spread: float) -> float:
        weight = layer.weight[:, : statistics.size].cpu().float()
        centres = F.linear(statistics.means, weight, layer.bias.cpu().float())
        scatter = spread * offsets @ weight.T
        right = [((centres[k] + scatter).argmax(1) == k).float().mean() for k in classes]
        return fmean(map(float, right))

    spread = next((s for s in _SPREADS if accuracy(before, s) >= _USUAL_ACCURACY), _SPREADS[-1])
    return accuracy(before, spread) - accuracy(after, spread)

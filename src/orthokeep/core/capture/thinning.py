"""Choosing a few of a layer's many positions, for a covariance that will be truncated anyway."""

import math
from collections import Counter

import torch
from torch import Tensor

from orthokeep.core.capture.outliers import OUTLIER, owners_of
from orthokeep.core.capture.rules import Patches

_EXACT_NUMBERS = 2**24  # of a layer's inputs are all taken, before thinning begins
_POSITIONS_A_SAMPLE = 32


class Thinner:
    """Draws positions in proportion to ‖δ‖², and weights them so that Σ‖δ‖²xxᵀ stays unbiased."""

    def __init__(self) -> None:
        self.taken = Counter[str]()
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, layer: str, patches: Patches, samples: int) -> Patches:
        inputs, deltas = patches
        positions = math.prod(patches.places)
        spare = max(_EXACT_NUMBERS - self.taken[layer], 0) * positions // max(inputs.numel(), 1)
        self.taken[layer] += inputs.numel()
        if positions <= (most := spare + _POSITIONS_A_SAMPLE * samples):
            return patches

        carrier = inputs if deltas is None else deltas
        carrier = carrier.to(torch.promote_types(carrier.dtype, torch.float32))
        importance = carrier.square().sum((-2, -1)).flatten().cpu().double()
        importance = _levelled(importance, samples)
        running = importance.cumsum(0)
        if not 0 < (total := float(running[-1])) < math.inf:
            return patches
        marks = (torch.arange(most).double() + torch.rand((), generator=self.generator)) / most
        drawn = torch.searchsorted(running, marks * total, right=True)
        chosen, times = drawn.unique(return_counts=True)
        scale = (times * total / most / importance[chosen]).sqrt().to(carrier)[:, None, None]
        index = torch.unravel_index(chosen.to(inputs.device), patches.places)
        scaled = (carrier[index] * scale)[None]
        return Patches(scaled, None) if deltas is None else Patches(inputs[index][None], scaled)


def _levelled(importance: Tensor, samples: int) -> Tensor:
    """So that a faulty sample does not take all the draws, and can be told from the others."""
    owners = owners_of(len(importance), samples)
    totals = importance.new_zeros(samples).index_add_(0, owners, importance)
    if not (usual := totals.median()):
        return importance
    return importance * (usual / totals).where(totals > OUTLIER * usual, 1)[owners]

"""Fitting the layers' memories into a number of bytes."""

import math
from collections.abc import Mapping
from statistics import fmean

from orthokeep.errors import InputError, warn
from orthokeep.layer import Layer
from orthokeep.memory.base import LayerMemory
from orthokeep.memory.settings import Settings

_BISECTIONS = 24


def fit_budget(
    states: dict[str, LayerMemory], layers: Mapping[str, Layer], settings: Settings
) -> dict[str, LayerMemory]:
    """Go to 16 bits, and then drop the directions that hold the least trace for each byte.

    A direction's trace counts as a share of its own layer's.
    """
    whole = sum(state.nbytes for state in states.values())
    if settings.budget is None or whole <= settings.budget:
        return states
    states = {name: state.halved() for name, state in states.items()}
    if sum(state.nbytes for state in states.values()) <= settings.budget:
        return states

    def cut(exponent: float) -> dict[str, tuple[LayerMemory, float]]:
        return {name: s.truncated(10**exponent, layers[name].shape) for name, s in states.items()}

    def size(exponent: float) -> int:
        return sum(state.nbytes for state, _ in cut(exponent).values())

    if (least := size(math.inf)) > settings.budget:
        raise InputError(
            f"a budget of {settings.budget:,} bytes is too small: this {settings.method} memory "
            f"needs at least {least:,}; raise the budget"
            + (", lower the samples or choose another method" if least == whole else "")
        )
    too_large, fits = -40.0, 0.0
    for _ in range(_BISECTIONS):
        middle = (too_large + fits) / 2
        too_large, fits = (middle, fits) if size(middle) > settings.budget else (too_large, middle)
    result = cut(fits)
    shares = [kept for _, kept in result.values()]
    warn(
        f"the {settings.method} memory was truncated from {whole:,} to {size(fits):,} bytes; it "
        f"keeps {fmean(shares):.1%} of a layer's trace on average, and {min(shares):.1%} at least"
    )
    # Copies, since a slice would keep the whole tensor alive.
    return {name: state.to(state.like.device, copy=True) for name, (state, _) in result.items()}

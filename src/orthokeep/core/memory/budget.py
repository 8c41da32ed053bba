"""Fitting a memory, and its file's header, into a number of bytes."""

import math
from statistics import fmean

from orthokeep.core.memory.base import LayerMemory
from orthokeep.core.memory.memory import Memory, header_bytes, header_of, states_of
from orthokeep.errors import InputError, warn

_ALL_OF_IT = 0.999  # of a trace; rounding to 16 bits changes about as much as the rest
_BISECTIONS = 24


def fit_budget(memory: Memory) -> Memory:
    """Go to 16 bits, and then drop the directions that hold the least trace for each byte.

    A direction's trace counts as a share of its own layer's.
    """
    header, fixed = header_of(memory), header_bytes(memory)
    budget, whole = header.settings.budget, fixed + memory.nbytes
    if budget is None or whole <= budget:
        return memory
    states = {name: state.halved() for name, state in states_of(memory).items()}
    if fixed + (halved := Memory(header, states)).nbytes <= budget:
        return halved

    def cut(exponent: float) -> dict[str, tuple[LayerMemory, float]]:
        return {n: s.truncated(10**exponent, header.layers[n].shape) for n, s in states.items()}

    def size(exponent: float) -> int:
        return fixed + sum(state.nbytes for state, _ in cut(exponent).values())

    if (least := size(math.inf)) > budget:
        raise InputError(
            f"a budget of {budget:,} bytes is too small: this {memory.method} memory "
            f"needs at least {least:,}; raise the budget"
            + (", lower the samples or choose another method" if least == whole else "")
        )
    too_large, fits = -40.0, 0.0
    for _ in range(_BISECTIONS):
        middle = (too_large + fits) / 2
        too_large, fits = (middle, fits) if size(middle) > budget else (too_large, middle)
    result = cut(fits)
    shares = [kept for _, kept in result.values()]
    if min(shares) < _ALL_OF_IT:
        warn(
            f"the {memory.method} memory was truncated from {whole:,} to {size(fits):,} bytes; it "
            f"keeps {fmean(shares):.1%} of a layer's trace on average, and {min(shares):.1%} at "
            "least"
        )
    # Copies, since a slice would keep the whole tensor alive.
    return Memory(header, {name: s.to(s.like.device, copy=True) for name, (s, _) in result.items()})

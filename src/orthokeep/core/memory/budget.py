"""Fitting a memory, and its file's header, into a number of bytes."""

import json
import math
from collections.abc import Callable, Sequence
from statistics import fmean

from orthokeep.core.memory.base import LayerMemory
from orthokeep.core.memory.memory import Memory, header_bytes, header_of, states_of
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError, warn

_ALL_OF_IT = 0.999  # of a trace; rounding to 16 bits changes about as much as the rest
_BISECTIONS = 24
_USUAL_SHARE, _LARGEST_SHARE = 0.5, 0.8  # of a budget, for class statistics
_ROOM_FOR_DIRECTIONS = 1.3  # times the least that they need
_WITHOUT = "Lessons will take steps, which learn less well than solving, and cannot use totals"

SECTION_HEADER_BYTES = 800


def beside(
    statistics: Statistics | None,
    classes: Sequence[str],
    settings: Settings,
    layers: Callable[[Settings], Memory],
) -> Memory:
    """Class statistics and names, and the memory that `layers` makes in what they leave."""
    if statistics and settings.method != "input":
        warn_of_no_statistics(settings.method)
        statistics = None
    if statistics and settings.budget:
        statistics = _in_their_share(statistics, settings.budget)
    taken = statistics.nbytes + SECTION_HEADER_BYTES if statistics else 0
    taken += len(json.dumps(json.dumps(classes))) + SECTION_HEADER_BYTES if classes else 0
    left = settings.budget and max(settings.budget - taken, 1)
    memory = layers(settings.model_copy(update={"budget": left}))
    header = header_of(memory).model_copy(update={"settings": settings})
    return Memory(header, states_of(memory), statistics, classes)


def warn_of_no_statistics(method: str) -> None:
    warn(f"a {method} memory has no class statistics, as auto has. {_WITHOUT}")


def _in_their_share(statistics: Statistics, budget: int) -> Statistics | None:
    """Half of the budget, or more where the means of many classes need it."""
    least = statistics.least_bytes
    wanted = max(_USUAL_SHARE * budget, _ROOM_FOR_DIRECTIONS * least)
    if kept := statistics.within(min(wanted, _LARGEST_SHARE * budget)):
        return kept
    warn(
        f"the statistics of {len(statistics.counts):,} classes do not fit a budget of {budget:,} "
        f"bytes, and are left out. {_WITHOUT}. A budget of "
        f"{math.ceil(least / _LARGEST_SHARE):,} keeps them"
    )
    return None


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
    return Memory(header, {name: s.copied() for name, (s, _) in result.items()})

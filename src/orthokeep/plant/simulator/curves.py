"""Separation curves: the chance that an object takes each exit of a machine.

`load` is the machine's mass flow as a fraction of its capacity.
"""

import math

_MESH_BLUR = 0.11  # in log size: an object's way through a mesh depends on how it lies


def _logistic(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)


def sieve(size: float, cuts: tuple[float, float], speed: float, load: float) -> list[float]:
    """Small, medium or large.

    A faster drum loosens the bed, which matters more the deeper it is, but leaves an object
    less time to find a hole. What finds none is carried over to the next exit.
    """
    loosened = 1 - math.exp(-speed / (2 + 7 * load))
    reached = 1 - math.exp(-50 / speed)
    fine, coarse = (loosened * reached * _logistic(math.log(c / size) / _MESH_BLUR) for c in cuts)
    return [fine, (1 - fine) * coarse, (1 - fine) * (1 - coarse)]


def magnet(magnetic: float, mass: float, field: float, load: float) -> list[float]:
    """Metal or non-metal.

    A stronger field lifts metal from deeper in the load, but drags light objects along with it.
    """
    lifted = _logistic(4 * math.log(magnetic * field / (0.15 + 0.25 * load))) if magnetic else 0
    dragged = (1 - math.exp(-0.5 * field**3 * (0.3 + load))) / (1 + mass / 0.02)
    metal = lifted + (1 - lifted) * dragged
    return [metal, 1 - metal]

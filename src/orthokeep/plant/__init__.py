"""A sorting plant: the file that describes it and, in `simulator`, a simulation of it."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.plant.simulator.recording import simulate

__all__ = ["simulate"]

__getattr__, __dir__ = lazy_names(__name__, {"simulator.recording": ["simulate"]})

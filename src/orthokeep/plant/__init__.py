"""The simulated sorting plant: its machines, its belts and its camera. It does not use torch."""

from orthokeep.plant.recording import simulate

__all__ = ["simulate"]

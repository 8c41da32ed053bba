"""The objects that flow through the plant."""

import math
from dataclasses import dataclass

from numpy.random import Generator

from orthokeep.plant.layout import Material


@dataclass(frozen=True)
class Item:
    name: str  # of its material
    material: Material
    length: float
    width: float
    mass: float
    look: int  # the seed of its colours, label and dents

    @classmethod
    def draw(cls, name: str, material: Material, rng: Generator) -> "Item":
        """One object. Sizes and masses are log-normal, and the mass has the material's mean."""
        assert material.length
        assert material.width
        size, slimness = rng.normal(0, material.spread, 2).clip(-0.35, 0.35) * (1, 0.5)
        return cls(
            name,
            material,
            material.length * math.exp(size + slimness),
            material.width * math.exp(size - slimness),
            material.mass * math.exp(2 * size - 2 * material.spread**2),
            int(rng.integers(2**32)),
        )

    @property
    def size(self) -> float:
        """What a sieve's mesh is compared with."""
        return math.sqrt(self.length * self.width)


@dataclass(frozen=True)
class Placed:
    """An item at rest on a belt."""

    item: Item
    along: float  # metres of belt since the start of the run
    across: float  # metres from the belt's edge
    angle: float
    on_top: bool  # of other items

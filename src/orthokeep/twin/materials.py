"""The materials that a node knows. A sample or a camera may add one during a run."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from orthokeep.errors import warn
from orthokeep.plant.description import Description, Material
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.messages import Record
from orthokeep.twin.topology import MOST_UNKNOWNS, Topology

_LEAST_OBJECTS = 0.1  # in a step: even a flow that is thought to be zero may bring one


@dataclass(frozen=True)
class Properties:
    """Of a material. For one that was added during a run, `magnetic` is None."""

    name: str
    mass: float  # of one object, in kg
    size: float | None = None  # √(length × width), in metres
    spread: float = 0.1  # of the size
    magnetic: float | None = None

    @property
    def declared(self) -> bool:
        return self.magnetic is not None


Catalogue = Mapping[str, Properties]  # the materials that the plant file declares


def catalogue(plant: Description) -> Catalogue:
    return {
        name: Properties(name, one.mass, _size(one), one.spread, one.magnetic)
        for name, one in plant.materials.items()
    }


def _size(material: Material) -> float | None:
    return (
        math.sqrt(material.length * material.width) if material.length and material.width else None
    )


def properties_of(name: str, declared: Catalogue) -> Properties:
    """A material that is not declared is taken to weigh as much as the average one."""
    return declared.get(name, Properties(name, fmean(one.mass for one in declared.values())))


def lumpiness(flows: Tensor, materials: Sequence[Properties], seconds: float) -> Tensor:
    """The variance of flows that are made of single objects, each averaged over `seconds`."""
    lumps = tensor([one.mass * (1 + 4 * one.spread**2) for one in materials]) / seconds
    return (flows + _LEAST_OBJECTS * lumps) * lumps


class MaterialsState(Record):
    materials: list[str] = []
    settled: int = 0  # the node's age, in periods, from which all nodes know these materials
    heard_of: list[str] = []  # materials to take up in the next period


class Materials:
    """A new material is first heard of, and is taken up when the next period begins."""

    def __init__(self, state: MaterialsState, declared: Catalogue, topology: Topology) -> None:
        self._state, self._declared, self._topology = state, declared, topology
        self.hear_of(declared)  # the plant file may have gained some since the state was saved

    @property
    def names(self) -> list[str]:
        """In the order of the node's arrays."""
        return self._state.materials

    @property
    def pending(self) -> list[str]:
        return self._state.heard_of

    @property
    def properties(self) -> list[Properties]:
        return [properties_of(name, self._declared) for name in self.names]

    def hear_of(self, names: Iterable[str]) -> None:
        """Note those that are new, as far as the window has room for them."""
        for name in names:
            known = self.names + self.pending
            fits = (len(known) + 1) * self._topology.window.steps <= MOST_UNKNOWNS
            if name not in known and fits:
                self.pending.append(name)
            elif name not in known:
                warn(f"the twin has no room for the material {name!r}; a longer step makes more")

    def take_up_next(self, age: int) -> None:
        self._state.materials = [*self.names, self.pending.pop(0)]
        self._state.settled = age + 2 * (self._topology.depth + 1)

    def are_settled(self, age: int) -> bool:
        """Whether the news of the last new material has had time to reach every node."""
        return not self.pending and age >= self._state.settled

"""The plant file: materials, machines, and what leads where."""

import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, model_validator
from typing_extensions import Self

from orthokeep.errors import InputError, listing, validating
from orthokeep.files import StrPath, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PAPER = Path(__file__).with_name("paper.toml")
_VERSION = 1

# Names become column headers and class names, so none may look like a formula or a path.
Name = Annotated[str, Field(pattern=r"^\w([\w -]*\w)?$")]
Fraction = Annotated[float, Field(ge=0, le=1)]
Rates = dict[str, Annotated[float, Field(ge=0, le=100)]]  # objects a second, by material
Side = Annotated[float, Field(ge=0.01, le=0.35)]  # so that an object fits on a belt


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Material(_Table):
    shape: Literal["bottle", "cup", "ball", "roll", "can"]
    length: Side
    width: Side
    mass: PositiveFloat
    spread: Annotated[float, Field(ge=0, le=0.3)] = (
        0.1  # of the size; the mass varies twice as much
    )
    magnetic: Fraction = 0


class SetPoint(_Table):
    value: PositiveFloat
    min: PositiveFloat
    max: PositiveFloat

    @model_validator(mode="after")
    def _within_bounds(self) -> Self:
        if not self.min <= self.value <= self.max:
            raise ValueError(f"{self.value:g} is not between {self.min:g} and {self.max:g}")
        return self


class Node(_Table):
    exits: ClassVar[tuple[str, ...]] = ()  # the keys that name the nodes downstream

    def targets(self) -> list[str]:
        return [getattr(self, key) for key in self.exits]


class Change(_Table):
    at: NonNegativeFloat
    rates: Rates


class Feed(Node):
    exits = ("to",)
    type: Literal["feed"]
    rates: Rates
    variation: Fraction = 0  # of each rate, which wanders over about half a minute
    changes: list[Change] = []
    to: str

    def rates_at(self, time: float) -> dict[str, float]:
        rates = dict(self.rates)
        for change in sorted(self.changes, key=lambda change: change.at):
            rates |= change.rates if change.at <= time else {}
        return rates


class Siever(Node):
    exits = ("small", "medium", "large")
    type: Literal["siever"]
    cuts: tuple[PositiveFloat, PositiveFloat]  # the two mesh sizes
    speed: SetPoint  # of the drum, in turns a minute
    capacity: PositiveFloat = 0.4  # kg/s
    small: str
    medium: str
    large: str

    @model_validator(mode="after")
    def _finer_mesh_first(self) -> Self:
        if self.cuts[0] >= self.cuts[1]:
            raise ValueError("cuts: the finer mesh comes first")
        return self


class Camera(_Table):
    belt_colour: tuple[Fraction, Fraction, Fraction] = (0.21, 0.22, 0.23)
    light: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)


class Conveyor(Node):
    exits = ("to",)
    type: Literal["conveyor"]
    delay: Annotated[float, Field(ge=2)]
    camera: Camera | None = None
    to: str


class MagneticSorter(Node):
    exits = ("metal", "non_metal")
    type: Literal["magnetic_sorter"]
    field: SetPoint  # as a fraction of the magnet's full strength
    capacity: PositiveFloat = 0.25  # kg/s
    metal: str
    non_metal: str


class Outlet(Node):
    type: Literal["outlet"]


AnyNode = Annotated[Feed | Siever | Conveyor | MagneticSorter | Outlet, Field(discriminator="type")]


class Layout(_Table):
    materials: dict[Name, Material]
    nodes: dict[Name, AnyNode]

    @model_validator(mode="after")
    def _connected(self) -> Self:
        for name, node in self.nodes.items():
            for key, target in zip(node.exits, node.targets(), strict=True):
                if target not in self.nodes or isinstance(self.nodes[target], Feed):
                    raise ValueError(
                        f"nodes.{name}.{key}: no machine or outlet is named {target!r}"
                    )
            if isinstance(node, Feed) and (
                unknown := node.rates_at(float("inf")).keys() - self.materials.keys()
            ):
                raise ValueError(f"nodes.{name}.rates: no material is named {min(unknown)!r}")
        if not any(isinstance(node, Feed) for node in self.nodes.values()):
            raise ValueError("nodes: the plant has no feed")
        try:
            self.order()
        except CycleError as error:
            raise ValueError(f"the loop {' → '.join(error.args[1])} needs a conveyor") from error
        return self

    def order(self) -> list[str]:
        """Each node after those that pass objects to it without delay."""
        sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(self.nodes, ()))
        for name, node in self.nodes.items():
            for target in [] if isinstance(node, Conveyor) else node.targets():
                sorter.add(target, name)
        return list(sorter.static_order())

    def without(self, names: set[str]) -> "Layout":
        """The same plant, with these materials taken out of every feed."""
        if unknown := names - self.materials.keys():
            raise InputError(
                f"the plant has no material {min(unknown)!r}; it has {listing(self.materials)}"
            )
        plant = self.model_dump()
        for node in plant["nodes"].values():
            for table in [node, *node["changes"]] if node["type"] == "feed" else []:
                table["rates"] = {k: v for k, v in table["rates"].items() if k not in names}
        return Layout.model_validate(plant)


def read_layout(path: StrPath | None = None) -> Layout:
    """A plant file, or by default the paper's plant."""
    path = PAPER if path is None else Path(path)
    try:
        content = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: broken TOML: {error}") from error
    if (version := content.pop("version", "missing")) != _VERSION:
        raise InputError(f"{path}: version is {version}; this orthokeep reads version = {_VERSION}")
    with validating(path):
        return Layout.model_validate(content)

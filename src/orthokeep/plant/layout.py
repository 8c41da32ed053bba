"""The whole plant file: a plant's description, and the truth from which it is simulated.

Each class here extends the one of the same name in `description` with the keys that only the
simulator may read. `describe` takes those keys out again, for the twin.
"""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from typing_extensions import Self

from orthokeep.errors import InputError, listing, validating
from orthokeep.io.files import LARGEST_SETTINGS, StrPath, read_text
from orthokeep.plant import description
from orthokeep.plant.description import PAPER, Description, Fraction, MaterialName, Name, Table

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_VERSION = 1

Rates = dict[str, Annotated[float, Field(ge=0, le=100)]]  # objects a second, by material


class Material(description.Material):
    shape: Literal["bottle", "cup", "ball", "roll", "can"] = "ball"


class SetPoint(description.SetPoint):
    by_hand: tuple[float, float] | None = None  # an operator moves it within this range


class PositiveSetPoint(description.PositiveSetPoint, SetPoint):
    pass


class Fault(Table):
    """How a simulated scale fails."""

    at: NonNegativeFloat
    gain: NonNegativeFloat = 1
    stuck: bool = False
    reads: float | None = None  # while it is stuck; by default its last reading


class Scale(description.Scale):
    missing: Fraction = 0  # the share of readings that get lost
    fault: Fault | None = None


class Change(Table):
    at: NonNegativeFloat
    rates: Rates


class Feed(description.Feed):
    scale: Scale | None = None
    rates: Rates = {}
    variation: Fraction = 0  # of each rate, which wanders over about half a minute
    changes: list[Change] = []

    def rates_at(self, time: float) -> dict[str, float]:
        rates = dict(self.rates)
        for change in sorted(self.changes, key=lambda change: change.at):
            rates |= change.rates if change.at <= time else {}
        return rates


class Siever(description.Siever):
    scale: Scale | None = None
    speed: PositiveSetPoint


class Camera(description.Camera):
    counting: bool = False  # without a model, it gives flows by material
    belt_colour: tuple[Fraction, Fraction, Fraction] = (0.21, 0.22, 0.23)
    light: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)


class Conveyor(description.Conveyor):
    scale: Scale | None = None
    camera: Camera | None = None


class Wear(Table):
    """From some time on, the coil loses a share of any field above some setting."""

    at: NonNegativeFloat
    above: PositiveFloat
    loses: Annotated[float, Field(ge=0, lt=1)]


class MagneticSorter(description.MagneticSorter):
    scale: Scale | None = None
    field: PositiveSetPoint
    wear: Wear | None = None


class Junction(description.Junction):
    scale: Scale | None = None


class Custom(description.Custom):
    scale: Scale | None = None
    set_points: Mapping[Name, SetPoint] = {}


class Outlet(description.Outlet):
    scale: Scale | None = None


AnyNode = Annotated[
    Feed | Siever | Conveyor | MagneticSorter | Junction | Custom | Outlet,
    Field(discriminator="type"),
]


class Sampling(Table):
    """A simulated operator sorts what enters a node, for a few spans of time."""

    node: str
    start: NonNegativeInt
    seconds: PositiveInt = 15
    count: PositiveInt = 1
    every: PositiveInt = 60
    noise: Fraction = 0.05
    slip: PositiveFloat = 1  # by which the masses are mistyped


class TwinSettings(description.TwinSettings):
    seconds: PositiveInt = 900  # that a simulated run lasts
    unknown: list[str] = []  # materials that the twin is not told of


class Layout(Description):
    materials: Annotated[Mapping[MaterialName, Material], Field(min_length=1)]
    nodes: Mapping[Name, AnyNode]
    twin: TwinSettings = TwinSettings()
    samples: list[Sampling] = []

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        named = {"twin.unknown": self.twin.unknown}
        for name, node in self.nodes.items():
            if isinstance(node, Feed):
                named[f"nodes.{name}.rates"] = [*node.rates_at(float("inf"))]
                named[f"nodes.{name}.expected"] = [*node.expected]
            elif isinstance(node, Outlet):
                named[f"nodes.{name}.wants"] = node.wants
            elif isinstance(node, description.Separator):
                named[f"nodes.{name}.splits"] = [*node.splits]
        for key, names in named.items():
            if unknown := set(names) - self.materials.keys():
                raise ValueError(f"{key}: no material is named {min(unknown)!r}")
        if not self.materials.keys() - set(self.twin.unknown):
            raise ValueError("twin.unknown: leaves the twin no material")
        self._check_tags()
        for index, sampling in enumerate(self.samples):
            if sampling.node not in self.nodes:
                raise ValueError(f"samples.{index}.node: no node is named {sampling.node!r}")
        return self

    def _check_tags(self) -> None:
        """What the twin writes must not be read as something else. Only a permit may be shared."""
        tables: dict[str, tuple[dict[str, str], dict[str, Any]]]
        tables = {"tags": (self.tags, self.signals()), "publish": (self.publish, self.results())}
        tags = {f"twin.{key}": getattr(self.twin, key) for key in ("heartbeat", "plant_heartbeat")}
        for table, (own, known) in tables.items():
            if unknown := own.keys() - known.keys():
                raise ValueError(f"{table}.{min(unknown)}: is not one of {listing(known)}")
            tags |= {f"{table}.{name}": tag for name, tag in own.items()}
        taken = [*tags.values(), *{one.permit for one in self.points().values()}]
        for key, tag in tags.items():
            if tag is not None and taken.count(tag) > 1:
                raise ValueError(f"{key}: {tag!r} is given twice")

    def by_hand(self) -> dict[tuple[str, str], tuple[float, float]]:
        """The range of each set-point that an operator moves, by its node and its key."""
        return {
            (name, key): point.by_hand
            for name, node in self.nodes.items()
            for key, point in node.points().items()
            if isinstance(point, SetPoint) and point.by_hand
        }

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
        return _checked(plant, self.path)


def _checked(content: object, path: Path) -> Layout:
    with validating(path):
        layout = Layout.model_validate(content)
    layout._path = path
    return layout


def read_layout(path: StrPath | None = None) -> Layout:
    """A plant file, or by default the paper's plant."""
    path = PAPER if path is None else Path(path)
    try:
        content = tomllib.loads(read_text(path, LARGEST_SETTINGS))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: broken TOML: {error}") from error
    if (version := content.pop("version", None)) != _VERSION:
        given = "missing" if version is None else json.dumps(version, default=str)
        raise InputError(f"{path}: version is {given}; this orthokeep reads version = {_VERSION}")
    return _checked(_in_kg_per_second(content), path)


def _in_kg_per_second(content: dict[str, Any]) -> dict[str, Any]:
    """The file's flows are in its own unit. What is malformed is left for the check."""
    with suppress(AttributeError, KeyError, TypeError):
        factor = description.KG_PER_SECOND[content["twin"]["unit"]]
        for node in content["nodes"].values():
            scale, expected = node.get("scale", {}), node.get("expected", {})
            for table, keys in ((node, ["capacity"]), (scale, ["noise"]), (expected, expected)):
                table.update({key: table[key] * factor for key in keys if key in table})
    return content


def describe(plant: StrPath | Description | None = None) -> Description:
    """What the twin may know of a plant, which is given as a layout or as for `read_layout`."""
    plant = plant if isinstance(plant, Description) else read_layout(plant)
    if not isinstance(plant, Layout):
        return plant
    content = _described(plant)
    for name in plant.twin.unknown:
        content["materials"].pop(name, None)
    with validating(plant.path):
        described = Description.model_validate(content)
    described._path = plant.path
    return described


def _described(value: object) -> Any:
    """As plain data, in which each table has only the keys that `description` declares."""
    if isinstance(value, Mapping):
        return {key: _described(one) for key, one in value.items()}
    if not isinstance(value, Table):
        return value
    known: type[Table] = next(
        kind for kind in type(value).__mro__ if kind.__module__ == description.__name__
    )
    return {key: _described(getattr(value, key)) for key in known.model_fields}

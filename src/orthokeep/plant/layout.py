"""The plant file: materials, machines, sensors, and what leads where.

The simulator and the twin both read it. Keys that are marked as truth are for the simulator alone.
"""

import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)
from typing_extensions import Self

from orthokeep.errors import InputError, listing, validating
from orthokeep.io.files import LARGEST_SETTINGS, StrPath, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PAPER = Path(__file__).parent / "paper.toml"
_VERSION = 1

# Names become column headers and class names, so none may look like a formula or a path.
Name = Annotated[str, Field(pattern=r"^\w([\w -]*\w)?$")]
Fraction = Annotated[float, Field(ge=0, le=1)]
Rates = dict[str, Annotated[float, Field(ge=0, le=100)]]  # objects a second, by material


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Material(_Table):
    shape: Literal["bottle", "cup", "ball", "roll", "can"] = "ball"
    length: PositiveFloat
    width: PositiveFloat
    mass: PositiveFloat
    spread: Annotated[float, Field(ge=0, le=0.3)] = 0.1  # of the size, and twice that of the mass
    magnetic: Fraction = 0


class SetPoint(_Table):
    value: float
    min: float
    max: float
    rate: PositiveFloat | None = None  # the most that it may move in a second
    by_hand: tuple[float, float] | None = None  # truth: someone else moves it within this range

    @model_validator(mode="after")
    def _within_bounds(self) -> Self:
        if not self.min <= self.value <= self.max:
            raise ValueError(f"{self.value:g} is not between {self.min:g} and {self.max:g}")
        return self


class PositiveSetPoint(SetPoint):
    min: PositiveFloat


class Fault(_Table):
    """Truth: how a simulated scale fails."""

    at: NonNegativeFloat
    gain: NonNegativeFloat = 1
    stuck: bool = False
    reads: float | None = None  # while it is stuck; by default its last reading


class Scale(_Table):
    """It weighs all that enters its node."""

    noise: Annotated[float, Field(ge=1e-4)]  # of one reading, in kg/s
    every: PositiveInt = 1  # the seconds that a reading averages over
    missing: Fraction = 0  # truth: the share of readings that get lost
    fault: Fault | None = None


class Node(_Table):
    exits: ClassVar[tuple[str, ...]] = ()  # the keys that name the nodes downstream

    scale: Scale | None = None

    def routes(self) -> dict[str, str]:
        """Where each exit leads."""
        return {key: getattr(self, key) for key in self.exits}

    def targets(self) -> list[str]:
        return list(self.routes().values())

    def points(self) -> dict[str, SetPoint]:
        return {key: value for key, value in self if isinstance(value, SetPoint)}

    def lag(self) -> float:
        """The seconds that an object takes to pass."""
        return getattr(self, "delay", 0.0)


class Separator(Node):
    """A machine with several exits, whose model in the twin can be the user's own."""

    model: str | None = None  # "file.py:Class" or "package.module:Class"
    options: dict[str, JsonValue] = {}  # its keyword arguments
    weights: str | None = None  # a safetensors file of its state
    learn: bool = False  # from the residuals

    @model_validator(mode="after")
    def _has_something_to_learn(self) -> Self:
        if self.learn and not self.weights:
            raise ValueError("learn: needs weights, beside which the learned ones are saved")
        if self.learn and self.lag():
            raise ValueError("learn: needs a machine with no delay; put a conveyor after it")
        return self


class Change(_Table):
    at: NonNegativeFloat
    rates: Rates


class Feed(Node):
    exits = ("to",)
    type: Literal["feed"]
    expected: dict[str, NonNegativeFloat] = {}  # kg/s by material, as the twin first guesses
    rates: Rates = {}  # truth, as are the next two
    variation: Fraction = 0  # of each rate, which wanders over about half a minute
    changes: list[Change] = []
    to: str

    def rates_at(self, time: float) -> dict[str, float]:
        rates = dict(self.rates)
        for change in sorted(self.changes, key=lambda change: change.at):
            rates |= change.rates if change.at <= time else {}
        return rates


class Siever(Separator):
    exits = ("small", "medium", "large")
    type: Literal["siever"]
    cuts: tuple[PositiveFloat, PositiveFloat]  # the two mesh sizes
    speed: PositiveSetPoint  # of the drum, in turns a minute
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
    model: str | None = None  # a detector's file. Without one, it takes in flows by material.
    noise: Annotated[float, Field(gt=0, le=1)] = 0.25  # the share of objects that it miscounts
    learn: bool = False  # new materials, from samples and residuals
    buffer: Annotated[int, Field(ge=60)] = 1800  # the frames that wait for a measurement
    # Truth:
    counting: bool = False  # without a model, it gives flows by material
    belt_colour: tuple[Fraction, Fraction, Fraction] = (0.21, 0.22, 0.23)
    light: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)

    @model_validator(mode="after")
    def _has_something_to_learn(self) -> Self:
        if self.learn and not self.model:
            raise ValueError("learn: needs a model")
        return self


class Conveyor(Node):
    exits = ("to",)
    type: Literal["conveyor"]
    delay: Annotated[float, Field(ge=2)]
    camera: Camera | None = None
    to: str


class Wear(_Table):
    """Truth: from some time on, the coil loses a share of any field above some setting."""

    at: NonNegativeFloat
    above: PositiveFloat
    loses: Annotated[float, Field(ge=0, lt=1)]


class MagneticSorter(Separator):
    exits = ("metal", "non_metal")
    type: Literal["magnetic_sorter"]
    field: PositiveSetPoint  # as a fraction of the magnet's full strength
    capacity: PositiveFloat = 0.25  # kg/s
    wear: Wear | None = None
    metal: str
    non_metal: str


class Junction(Node):
    exits = ("to",)
    type: Literal["junction"]
    to: str


class Custom(Separator):
    """A machine that only the twin knows."""

    type: Literal["custom"]
    model: str
    to: Annotated[dict[Name, str], Field(min_length=1)]  # by exit
    set_points: dict[Name, SetPoint] = {}
    delay: NonNegativeFloat = 0

    def routes(self) -> dict[str, str]:
        return self.to

    def points(self) -> dict[str, SetPoint]:
        return self.set_points


class Outlet(Node):
    type: Literal["outlet"]
    wants: list[str] = []  # materials
    purity: NonNegativeFloat = 1  # this and the next are weights in the loss
    recovery: NonNegativeFloat = 1


AnyNode = Annotated[
    Feed | Siever | Conveyor | MagneticSorter | Junction | Custom | Outlet,
    Field(discriminator="type"),
]


class Sampling(_Table):
    """Truth: a simulated operator sorts what enters a node, for a few spans of time."""

    node: str
    start: NonNegativeInt
    seconds: PositiveInt = 15
    count: PositiveInt = 1
    every: PositiveInt = 60
    noise: Fraction = 0.05
    slip: PositiveFloat = 1  # by which the masses are mistyped


class TwinSettings(_Table):
    step: PositiveInt = 5  # seconds, of a time step and of a period
    seconds: PositiveInt = 900  # that a simulated run lasts
    unknown: list[str] = []  # materials that the twin is not told of
    weighing_noise: Annotated[float, Field(gt=0, le=1)] = 0.05  # of a hand-sorted mass
    topic: Annotated[str, Field(pattern=r"^[\w-]+(/[\w-]+)*$")] = "orthokeep"
    timeout: PositiveFloat = 5  # seconds that a period may take over MQTT


class Layout(_Table):
    materials: Annotated[dict[Name, Material], Field(min_length=1)]
    nodes: dict[Name, AnyNode]
    twin: TwinSettings = TwinSettings()
    samples: list[Sampling] = []
    _path: Path = PrivateAttr(PAPER)

    @property
    def path(self) -> Path:
        """Of its file, beside which the files that it names are looked for."""
        return self._path

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        named = {"twin.unknown": self.twin.unknown}
        for name, node in self.nodes.items():
            if isinstance(node, Feed):
                named[f"nodes.{name}.rates"] = [*node.rates_at(float("inf"))]
                named[f"nodes.{name}.expected"] = [*node.expected]
            elif isinstance(node, Outlet):
                named[f"nodes.{name}.wants"] = node.wants
            if node.scale and max(pair := (node.scale.every, self.twin.step)) % min(pair):
                raise ValueError(
                    f"nodes.{name}.scale.every: must divide twin.step, {self.twin.step}, or be a "
                    "multiple of it"
                )
        for key, names in named.items():
            if unknown := set(names) - self.materials.keys():
                raise ValueError(f"{key}: no material is named {min(unknown)!r}")
        if not self.materials.keys() - set(self.twin.unknown):
            raise ValueError("twin.unknown: leaves the twin no material")
        for index, sampling in enumerate(self.samples):
            if sampling.node not in self.nodes:
                raise ValueError(f"samples.{index}.node: no node is named {sampling.node!r}")
        return self

    @model_validator(mode="after")
    def _connected(self) -> Self:
        for name, node in self.nodes.items():
            for key, target in node.routes().items():
                if target not in self.nodes or isinstance(self.nodes[target], Feed):
                    raise ValueError(
                        f"nodes.{name}.{key}: no machine or outlet is named {target!r}"
                    )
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
            for target in [] if node.lag() else node.targets():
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
    if (version := content.pop("version", "missing")) != _VERSION:
        raise InputError(f"{path}: version is {version}; this orthokeep reads version = {_VERSION}")
    return _checked(content, path)

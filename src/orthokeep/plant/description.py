"""What is known of a plant: its materials, machines and sensors, and what leads where.

This is all that the twin is given. `layout` adds what only the simulator may know.
"""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)
from typing_extensions import Self

PAPER = Path(__file__).with_name("paper.toml")

# Names become column headers and class names, so none may look like a formula or a path.
Name = Annotated[str, Field(pattern=r"^\w([\w -]*\w)?$")]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Material(Table):
    length: PositiveFloat
    width: PositiveFloat
    mass: PositiveFloat
    spread: Annotated[float, Field(ge=0, le=0.3)] = 0.1  # of the size, and twice that of the mass
    magnetic: Fraction = 0


class SetPoint(Table):
    value: float
    min: float
    max: float
    rate: PositiveFloat | None = None  # the most that it may move in a second

    @model_validator(mode="after")
    def _within_bounds(self) -> Self:
        if not self.min <= self.value <= self.max:
            raise ValueError(f"{self.value:g} is not between {self.min:g} and {self.max:g}")
        return self


class PositiveSetPoint(SetPoint):
    min: PositiveFloat


class Scale(Table):
    """It weighs all that enters its node."""

    noise: Annotated[float, Field(ge=1e-4)]  # of one reading, in kg/s
    every: PositiveInt = 1  # the seconds that a reading averages over


class Node(Table):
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


class Feed(Node):
    exits = ("to",)
    type: Literal["feed"]
    expected: dict[str, NonNegativeFloat] = {}  # kg/s by material, as the twin first guesses
    to: str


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


class Camera(Table):
    model: str | None = None  # a detector's file. Without one, it takes in flows by material.
    noise: Annotated[float, Field(gt=0, le=1)] = 0.25  # the share of objects that it miscounts
    learn: bool = False  # new materials, from samples and residuals
    buffer: Annotated[int, Field(ge=60)] = 1800  # the frames that wait for a measurement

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


class MagneticSorter(Separator):
    exits = ("metal", "non_metal")
    type: Literal["magnetic_sorter"]
    field: PositiveSetPoint  # as a fraction of the magnet's full strength
    capacity: PositiveFloat = 0.25  # kg/s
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
    set_points: Mapping[Name, SetPoint] = {}
    delay: NonNegativeFloat = 0

    def routes(self) -> dict[str, str]:
        return self.to

    def points(self) -> dict[str, SetPoint]:
        return dict(self.set_points)


class Outlet(Node):
    type: Literal["outlet"]
    wants: list[str] = []  # materials
    purity: NonNegativeFloat = 1  # this and the next are weights in the loss
    recovery: NonNegativeFloat = 1


AnyNode = Annotated[
    Feed | Siever | Conveyor | MagneticSorter | Junction | Custom | Outlet,
    Field(discriminator="type"),
]


class TwinSettings(Table):
    step: PositiveInt = 5  # seconds, of a time step and of a period
    weighing_noise: Annotated[float, Field(gt=0, le=1)] = 0.05  # of a hand-sorted mass
    topic: Annotated[str, Field(pattern=r"^[\w-]+(/[\w-]+)*$")] = "orthokeep"
    timeout: PositiveFloat = 5  # seconds that a period may take over MQTT


class Description(Table):
    materials: Annotated[Mapping[Name, Material], Field(min_length=1)]
    nodes: Mapping[Name, AnyNode]
    twin: TwinSettings = TwinSettings()
    _path: Path = PrivateAttr(PAPER)

    @property
    def path(self) -> Path:
        """Of its file, beside which the files that it names are looked for."""
        return self._path

    @model_validator(mode="after")
    def _scales_fit_the_step(self) -> Self:
        for name, node in self.nodes.items():
            if node.scale and max(pair := (node.scale.every, self.twin.step)) % min(pair):
                raise ValueError(
                    f"nodes.{name}.scale.every: must divide twin.step, {self.twin.step}, or be a "
                    "multiple of it"
                )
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

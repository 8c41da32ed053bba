"""What is known of a plant: its materials, machines and sensors, and what leads where.

This is all that the twin is given. `layout` adds what only the simulator may know.
"""

import re
from collections.abc import Mapping
from datetime import datetime, time
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    field_validator,
    model_validator,
)
from typing_extensions import Self

PAPER = Path(__file__).with_name("paper.toml")


def _name(text: str) -> str:
    """It becomes a folder, a topic and a part of a signal's name."""
    if not re.fullmatch(r"\w([\w -]*\w)?", text):
        raise ValueError(f"{text!r} must be letters and digits, with any spaces or hyphens inside")
    return text


def _material_name(text: str) -> str:
    """It becomes a column's header, and so must not look like a formula."""
    if not (re.match(r"\w", text) and text.isprintable() and text == text.strip()):
        raise ValueError(f"{text!r} must start with a letter or a digit, and end with no space")
    return text


Name = Annotated[str, AfterValidator(_name)]
MaterialName = Annotated[str, AfterValidator(_material_name)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Unit = Literal["kg/s", "kg/min", "kg/h", "t/h"]

KG_PER_SECOND = {"kg/s": 1.0, "kg/min": 1 / 60, "kg/h": 1 / 3600, "t/h": 1 / 3.6}
KILOGRAMS = {"kg": 1.0, "g": 1e-3, "t": 1e3}
_ROUNDING = 0.011  # by which shares may miss 1


class Signal(NamedTuple):
    node: str
    field: str  # of a reading
    key: str  # within that


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Material(Table):
    length: PositiveFloat | None = None  # with the width, for the simulator and the built-in siever
    width: PositiveFloat | None = None
    mass: PositiveFloat = 0.02  # of one object
    spread: Annotated[float, Field(ge=0, le=0.3)] = 0.1  # of the size, and twice that of the mass
    magnetic: Fraction = 0


class SetPoint(Table):
    value: float
    min: float
    max: float
    rate: PositiveFloat | None = None  # the most that it may move in a second
    resolution: PositiveFloat | None = None  # of which the plant takes only multiples
    permit: str | None = None  # a tag that must be true for the twin to write

    @model_validator(mode="after")
    def _within_bounds(self) -> Self:
        if not self.min <= self.value <= self.max:
            raise ValueError(f"{self.value:g} is not between {self.min:g} and {self.max:g}")
        return self


class PositiveSetPoint(SetPoint):
    min: PositiveFloat


class Scale(Table):
    """It weighs all that enters its node."""

    noise: Annotated[float, Field(ge=1e-4)] | None = None  # of one reading; by default estimated
    every: PositiveInt = 1  # the seconds that a reading averages over
    counter: Literal["kg", "t"] | None = None  # it gives a running total in this, and no flow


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
    # A table in place of a model: by material and by exit, a share or one for each of `over`.
    splits: dict[str, dict[str, Fraction | list[Fraction]]] = {}
    over: Annotated[dict[str, list[float]], Field(max_length=1)] = {}  # by set-point
    model_error: PositiveFloat | None = None  # of its log-odds; by default estimated
    selective: bool = True  # false for one that splits all materials alike, such as a flap

    @model_validator(mode="after")
    def _has_a_sound_table(self) -> Self:
        if self.splits and (self.model or self.weights):
            raise ValueError("splits: give either a table or a model")
        for key, values in self.over.items():
            if not self.splits or key not in self.points():
                raise ValueError(f"over.{key}: needs splits, and a set-point of that name")
            if len(values) < 2 or any(a >= b for a, b in pairwise(values)):
                raise ValueError(f"over.{key}: needs two or more values, which rise")
        tables = [*map(self.shares, self.splits)]
        if not self.selective and any(one != tables[0] for one in tables):
            raise ValueError("splits: differ by material, though selective is false")
        return self

    def shares(self, material: str) -> list[list[float]]:
        """From its table: (values in `over`, exits). One exit that is left out gets the rest."""
        given, exits = self.splits[material], [*self.routes()]
        count = max(map(len, self.over.values()), default=1)
        if unknown := given.keys() - {*exits}:
            raise ValueError(f"splits.{material}: has no exit {min(unknown)!r}")
        if any(isinstance(one, list) and len(one) != count for one in given.values()):
            raise ValueError(f"splits.{material}: a list needs a share for each value in over")
        rows = []
        for index in range(count):
            own = {k: one[index] if isinstance(one, list) else one for k, one in given.items()}
            rest = 1 - sum(own.values())
            if rest < -_ROUNDING or (rest > _ROUNDING and len(own) != len(exits) - 1):
                raise ValueError(
                    f"splits.{material}: the shares add up to {1 - rest:.3g}, not 1; only one exit "
                    "may be left out, to take the rest"
                )
            rows.append(
                [own.get(key, max(rest, 0) * (len(own) == len(exits) - 1)) for key in exits]
            )
        return rows

    @model_validator(mode="after")
    def _has_something_to_learn(self) -> Self:
        if self.learn and not self.weights:
            raise ValueError("learn: needs weights, beside which the learned ones are saved")
        if self.learn and self.lag():
            raise ValueError("learn: needs a machine with no delay; put a conveyor after it")
        return self


class Wander(Table):
    """Standard deviations, as shares of a flow. By default they are estimated."""

    total: PositiveFloat | None = None  # of all materials together
    materials: PositiveFloat | None = None  # of each by itself


class Feed(Node):
    exits = ("to",)
    type: Literal["feed"]
    expected: dict[str, NonNegativeFloat] = {}  # kg/s by material, as the twin first guesses
    wander: Wander = Wander()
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
    source: NonNegativeInt | str | None = None  # a camera's number, a URL, or a recorded video
    start: datetime | float | None = None  # of that video, on the readings' clock
    classes: dict[str, MaterialName] = {}  # the material of each of the model's classes
    noise: Annotated[float, Field(gt=0, le=1)] = 0.25  # the share of objects that it miscounts
    learn: bool = False  # new materials, from samples and residuals
    buffer: Annotated[int, Field(ge=60)] = 1800  # the frames that wait for a measurement

    @model_validator(mode="after")
    def _has_the_model_that_it_needs(self) -> Self:
        given = {"learn": self.learn, "source": self.source is not None, "classes": self.classes}
        if not self.model and (key := next(filter(given.get, given), None)):
            raise ValueError(f"{key}: needs a model")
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
    to: Annotated[dict[Name, str], Field(min_length=1)]  # by exit
    set_points: Mapping[Name, SetPoint] = {}
    delay: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if not self.model and not self.splits:
            raise ValueError("needs splits or a model")
        return self

    def routes(self) -> dict[str, str]:
        return self.to

    def points(self) -> dict[str, SetPoint]:
        return dict(self.set_points)


class Outlet(Node):
    type: Literal["outlet"]
    wants: list[str] = []  # materials
    purity: NonNegativeFloat = 1  # this and the next are weights in the loss
    recovery: NonNegativeFloat = 1
    price: float | None = None  # of a tonne, and negative for a fee. With any, the loss is money.
    min_purity: Fraction | None = None
    off_spec_price: float = 0  # below that purity

    @model_validator(mode="after")
    def _has_a_price_to_lose(self) -> Self:
        if self.min_purity is None:
            return self
        if not self.wants or self.price is None or self.price <= self.off_spec_price:
            raise ValueError("min_purity: needs wants, and a price above off_spec_price")
        return self


AnyNode = Annotated[
    Feed | Siever | Conveyor | MagneticSorter | Junction | Custom | Outlet,
    Field(discriminator="type"),
]


class TwinSettings(Table):
    step: PositiveInt = 5  # seconds, of a time step and of a period
    weighing_noise: Annotated[float, Field(gt=0, le=1)] = 0.05  # of a hand-sorted mass
    topic: str = "orthokeep"
    timeout: PositiveFloat = 5  # seconds that a period may take over MQTT
    unit: Unit = "kg/s"  # of the plant file, of readings that name none, and of the report
    timezone: str | None = None  # of times that name none, and of the report
    currency: Annotated[str, Field(max_length=10)] = ""
    heartbeat: str | None = None  # a tag in which the twin counts up, while it writes or publishes
    plant_heartbeat: str | None = None  # a tag that must keep changing for it to write

    @field_validator("topic")
    @classmethod
    def _is_a_topic(cls, topic: str) -> str:
        if not re.fullmatch(r"[\w-]+(/[\w-]+)*", topic):
            raise ValueError(f"{topic!r} must be words with / between them, such as plant/line-2")
        return topic

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, name: str | None) -> str | None:
        if name is not None and name not in available_timezones():
            raise ValueError(f"{name!r} is not a time zone such as Europe/Berlin")
        return name

    @property
    def zone(self) -> ZoneInfo | None:
        return ZoneInfo(self.timezone) if self.timezone else None


class Description(Table):
    materials: Annotated[Mapping[MaterialName, Material], Field(min_length=1)]
    nodes: Mapping[Name, AnyNode]
    twin: TwinSettings = TwinSettings()
    tags: dict[str, str] = {}  # what the plant's own systems call each signal
    publish: dict[str, str] = {}  # the same, for the twin's results
    shifts: dict[Name, time] = {}  # when each begins, every day
    _path: Path = PrivateAttr(PAPER)

    @property
    def path(self) -> Path:
        """Of its file, beside which the files that it names are looked for."""
        return self._path

    def signals(self) -> dict[str, Signal]:
        """All that can be read, by names such as NODE.scale."""
        signals = {}
        for name, node in self.nodes.items():
            if node.scale:
                signals[f"{name}.scale"] = Signal(name, "scale", "")
            signals |= {f"{name}.{key}": Signal(name, "set_points", key) for key in node.points()}
            for material in self.materials if isinstance(node, Conveyor) and node.camera else ():
                signals[f"{name}.camera.{material}"] = Signal(name, "camera", material)
        return signals

    def scale_of(self, signal: str) -> Scale | None:
        node, _, key = signal.partition(".")
        return self.nodes[node].scale if key == "scale" and node in self.nodes else None

    def points(self) -> dict[str, SetPoint]:
        """By their signals' names."""
        nodes = self.nodes.items()
        return {f"{n}.{key}": one for n, node in nodes for key, one in node.points().items()}

    def results(self) -> dict[str, tuple[str, ...]]:
        """All that can be published, by names such as NODE.flow, with the parts of each name."""
        results = list[tuple[str, ...]]()
        for name, node in self.nodes.items():
            results += [(name, "flow"), *((name, "flows", one) for one in self.materials)]
            results += [(name, "valid"), (name, "flagged")]
            if isinstance(node, Outlet) and node.wants:
                results += [(name, "purity"), (name, "recovery")]
            results += [(name, one, key) for key in node.points() for one in ("advice", "override")]
        return {".".join(parts): parts for parts in results}

    def prices(self) -> dict[str, float]:
        outlets = ((name, one) for name, one in self.nodes.items() if isinstance(one, Outlet))
        return {name: one.price for name, one in outlets if one.price is not None}

    @field_validator("tags", "publish", mode="before")
    @classmethod
    def _with_dotted_keys(cls, tags: Any) -> Any:
        """TOML reads the key feed.scale as a table in a table."""
        while isinstance(tags, dict) and any(isinstance(one, dict) for one in tags.values()):
            tags = {
                f"{name}.{key}".removesuffix("."): value
                for name, one in tags.items()
                for key, value in (one if isinstance(one, dict) else {"": one}).items()
            }
        return tags

    @field_validator("shifts")
    @classmethod
    def _begin_apart(cls, shifts: dict[str, time]) -> dict[str, time]:
        if len({*shifts.values()}) < len(shifts) or any(one.tzinfo for one in shifts.values()):
            raise ValueError('each needs its own time on the plant\'s clock, such as "06:00"')
        return shifts

    @field_validator("shifts", mode="before")
    @classmethod
    def _are_no_numbers(cls, shifts: Any) -> Any:
        """pydantic would take 6 for six seconds after midnight."""
        if isinstance(shifts, dict) and any(isinstance(t, int | float) for t in shifts.values()):
            raise ValueError('give when each begins as a time, such as "06:00"')
        return shifts

    @model_validator(mode="after")
    def _machines_know_the_materials(self) -> Self:
        sizeless = [name for name, one in self.materials.items() if not (one.length and one.width)]
        for name, node in self.nodes.items():
            if isinstance(node, Siever) and sizeless and not (node.model or node.splits):
                raise ValueError(f"materials.{sizeless[0]}: {name} needs its length and width")
            listed = node.splits if isinstance(node, Separator) and node.selective else {}
            if listed and (missing := self.materials.keys() - listed.keys()):
                raise ValueError(f"nodes.{name}.splits: lacks {min(missing)}")
        return self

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

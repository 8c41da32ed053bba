"""All that enters a node, leaves it, or passes between two. Over MQTT each is JSON."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)
from torch import Tensor
from typing_extensions import Self

from orthokeep.plant.description import MaterialName

LARGEST_AMOUNT = 1e6
_LARGEST = 1e18


def _array(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        array = torch.tensor(value, dtype=torch.float64)
    except (TypeError, RuntimeError, OverflowError) as error:
        raise ValueError("not an array of numbers") from error
    if not (array.abs() < _LARGEST).all():
        raise ValueError("holds a number that is not finite, or is too large")
    return array


Array = Annotated[Tensor, PlainValidator(_array), PlainSerializer(Tensor.tolist)]
Time = Annotated[float, Field(ge=0, le=1e11)]  # seconds
Period = Annotated[int, Field(ge=0, le=10**11)]
Amount = Annotated[float, Field(ge=-LARGEST_AMOUNT, le=LARGEST_AMOUNT)]
Band = tuple[float, float]  # a mean and its standard deviation


class Record(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"
    )


class Reading(Record):
    """What a node's sensors gave for the interval that begins at `time`. Flows are in kg/s."""

    kind: Literal["reading"] = "reading"
    node: str
    time: Time
    scale: Amount | None = None
    camera: dict[MaterialName, Amount] | None = None  # by material, for one second
    frame: bytes | None = None  # an image, for the camera's own detector; they should overlap
    set_points: dict[str, Amount] = {}  # as they really are
    permits: dict[str, bool] = {}  # of the set-points that name one
    held: bool = False  # `scale` is an earlier value, which a historian did not store again
    deadband: Amount = 0  # by which the scale had to change for that historian to store it


class Sample(Record):
    """Quality control: the kilograms of some materials that entered a node over a span of time."""

    kind: Literal["sample"] = "sample"
    node: str
    start: Time
    end: Time
    masses: Annotated[
        dict[MaterialName, Annotated[float, Field(ge=0, le=1e9)]], Field(min_length=1)
    ]

    @model_validator(mode="after")
    def _has_a_span(self) -> Self:
        if self.end <= self.start:
            raise ValueError("the end must be after the start")
        return self

    @property
    def name(self) -> str:
        return f"the sample at {self.node} from {self.start:.12g} to {self.end:.12g} s"


class Event(Record):
    kind: Literal[
        "flagged",
        "cleared",
        "material",
        "sample",
        "refused",
        "learned",
        "held",
        "outage",
        "stop",
        "start",
        "write",
        "override",
    ]
    text: str
    pictures: list[bytes] = []  # JPEG: frames before and after learning, in pairs
    materials: list[str] = []  # that a camera has learned


Report = Callable[[Event], None]  # how a part of a node tells what has happened


class ScaleCheck(Record):
    chance: float  # that the scale is faulty, if it has not been named
    resolution: float  # the standard deviation with which a recent step in its gain is seen


class Outlook(Record):
    """What an outlet would get in the long run, of the present feed."""

    flow: float
    purity: float | None
    recovery: float | None
    revenue: float | None  # in an hour


class Status(Record):
    """A node after a period. Flows are those that entered it in the step that begins at `time`."""

    kind: Literal["status"] = "status"
    node: str
    period: Period
    time: float
    flows: dict[str, Band]
    total: Band
    residuals: dict[str, Band]  # by sensor: its reading less what all the others say
    flagged: list[str]  # sensors
    set_points: dict[str, float]
    loss: float | None  # an outlet's own, as forecast
    events: list[Event]
    gain: Band | None = None  # of its scale: what it reads of a true 1
    check: ScaleCheck | None = None
    noise: float | None = None  # of one reading of its scale
    suspects: list[str] = []  # the nodes of which one has a faulty scale, if it is not known which
    as_run: dict[str, float] = {}  # its set-points, as the plant last reported them
    benefits: dict[str, float] = {}  # by how much the advice for each lowers the loss
    held: str | None = None  # why its advice does not move
    limited: str | None = None  # why it goes no further
    outlooks: list[Outlook] = []  # of an outlet: as run, and as advised
    reading: Band | None = None  # of its scale in that step, with no correction
    filmed: bool = False  # its camera gave flows for that step
    zero: float | None = None  # what its scale read at the last stop
    stopped: bool = False  # a feed, in that step
    dead_scales: list[str] = []  # the silent and the stuck, if they are half of the plant's or more


class Gradient(Record):
    """Of a loss in an edge's flows, as (rows, materials).

    A sample's has one row, for its span of time. The goal's has one for each row of `steady`.
    """

    source: str  # "goal", or a sample's name
    start: float
    end: float
    slope: Array
    curvature: Array  # the diagonal
    spread: Array | None = None  # only version 0.1 sent one


class Block(Record):
    """A node's means over about a minute of material, for the calibration."""

    node: str
    number: int
    materials: list[MaterialName]
    scale: Band | None = None
    camera: dict[MaterialName, Band] = {}
    shares: Array | None = None  # (exits, materials): by its model alone
    basis: Array | None = None  # the gradient of its log-odds in their offsets' coefficients
    model: str = ""  # which changes when the model has learned
    in_range: bool = True  # all its set-points, as they must be for the model to hold


class Calibration(Record):
    """What the calibration has found for one node."""

    materials: list[MaterialName]
    mean: Array | None = None  # a feed's composition, or the coefficients of a model's offsets
    covariance: Array | None = None
    gain: Band = (1, 0)
    zero: float | None = None
    faulty: bool = False  # its scale
    check: ScaleCheck | None = None
    suspects: list[str] = []


class Message(Record):
    """Between the two ends of an edge, which `source` and `exit` name.

    A forecast goes downstream, with a mean and a covariance. Evidence goes upstream, as a
    likelihood's information and precision, and so do gradients.
    """

    kind: Literal["evidence", "forecast", "gradients"]
    source: str
    exit: str
    round: Annotated[int, Field(ge=0, le=2)]
    materials: Annotated[list[MaterialName], Field(min_length=1)]
    vector: Array | None = None
    matrix: Array | None = None
    supply: dict[str, dict[str, Amount]] = {}  # each feed's levels
    steady: Array | None = None  # (PATH, materials): the flows in the long run
    idle: bool = False  # every feed upstream
    gradients: list[Gradient] = []
    complete: bool = True  # false if a node further on was not heard from
    live: list[str] = []  # the nodes whose scales are known to be live
    # Any kind of message may pass these on, toward the lead or away from it.
    blocks: list[Block] = []
    samples: list[Sample] = []
    calibrations: dict[str, Calibration] = {}  # by node

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.kind, self.source, self.exit, self.round

    def arrays(self) -> tuple[Tensor, Tensor]:
        """The vector and the matrix, which evidence and forecasts always have."""
        assert self.vector is not None
        assert self.matrix is not None
        return self.vector, self.matrix

    def check(self, steps: int) -> None:
        """Raises ValueError unless it fits a window of so many steps, and is a true Gaussian."""
        count = len(self.materials)
        size, vector, matrix = steps * count, self.vector, self.matrix
        if len(set(self.materials)) < count:
            raise ValueError("names a material twice")
        for one in self.gradients:
            shape = (PATH if one.source == GOAL else 1), count
            if {one.slope.shape, one.curvature.shape} != {shape} or one.curvature.min() < 0:
                raise ValueError("a gradient does not fit the window")
            if one.end <= one.start:
                raise ValueError("a gradient has no span")
        if self.steady is not None and self.steady.shape != (PATH, count):
            raise ValueError("its steady flows do not fit")
        if self.kind == "gradients":
            return
        if vector is None or matrix is None or (*vector.shape, *matrix.shape) != (size,) * 3:
            raise ValueError("does not fit the window")
        values = torch.linalg.eigvalsh(matrix)
        tolerance = 1e-6 * values[-1].abs() + 1e-12
        if values[0] < -tolerance or (matrix - matrix.T).abs().max() > tolerance:
            raise ValueError("is no Gaussian")


GOAL = "goal"
PATH = 5  # sets of set-points, evenly spaced from those as run to those advised

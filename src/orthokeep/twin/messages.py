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

from orthokeep.plant.description import Name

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
Amount = Annotated[float, Field(ge=-1e6, le=1e6)]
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
    camera: dict[Name, Amount] | None = None  # by material, for one second
    frame: bytes | None = None  # an image of one second of belt, for the camera's own detector
    set_points: dict[str, Amount] = {}  # as they really are


class Sample(Record):
    """Quality control: the kilograms of some materials that entered a node over a span of time."""

    kind: Literal["sample"] = "sample"
    node: str
    start: Time
    end: Time
    masses: Annotated[dict[Name, Annotated[float, Field(ge=0, le=1e9)]], Field(min_length=1)]

    @model_validator(mode="after")
    def _has_a_span(self) -> Self:
        if self.end <= self.start:
            raise ValueError("the end must be after the start")
        return self

    @property
    def name(self) -> str:
        return f"the sample at {self.node} from {self.start:.12g} to {self.end:.12g} s"


class Event(Record):
    kind: Literal["flagged", "cleared", "material", "sample", "refused", "learned", "held"]
    text: str
    pictures: list[bytes] = []  # JPEG: frames before and after learning, in pairs


Report = Callable[[Event], None]  # how a part of a node tells what has happened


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


class Gradient(Record):
    """Of a loss in an edge's flows over a span of time, as (parts of the span, materials)."""

    source: str  # "goal", or a sample's name
    start: float
    end: float
    slope: Array
    curvature: Array  # the diagonal
    spread: Array | None = None  # the gradient in the flows' covariance


class Message(Record):
    """Between the two ends of an edge, which `source` and `exit` name.

    A forecast goes downstream, with a mean and a covariance. Evidence goes upstream, as a
    likelihood's information and precision, and so do gradients.
    """

    kind: Literal["evidence", "forecast", "gradients"]
    source: str
    exit: str
    round: Annotated[int, Field(ge=0, le=2)]
    materials: Annotated[list[Name], Field(min_length=1)]
    vector: Array | None = None
    matrix: Array | None = None
    supply: dict[str, dict[str, Amount]] = {}  # each feed's forecast flows
    gradients: list[Gradient] = []
    complete: bool = True  # false if a node further on was not heard from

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
            rows, spread = (steps, (size, size)) if one.source == GOAL else (1, None)
            shapes = one.slope.shape, one.curvature.shape, getattr(one.spread, "shape", None)
            if shapes != ((rows, count), (rows, count), spread) or one.curvature.min() < 0:
                raise ValueError("a gradient does not fit the window")
            if one.end <= one.start:
                raise ValueError("a gradient has no span")
        if self.kind == "gradients":
            return
        if vector is None or matrix is None or (*vector.shape, *matrix.shape) != (size,) * 3:
            raise ValueError("does not fit the window")
        values = torch.linalg.eigvalsh(matrix)
        tolerance = 1e-6 * values[-1].abs() + 1e-12
        if values[0] < -tolerance or (matrix - matrix.T).abs().max() > tolerance:
            raise ValueError("is no Gaussian")


GOAL = "goal"

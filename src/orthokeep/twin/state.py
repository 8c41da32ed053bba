"""All that a node carries from one period to the next, which is what a restart resumes from."""

import json
from pathlib import Path
from typing import Literal

from orthokeep.errors import InputError, validating
from orthokeep.io.files import read_text, write_text
from orthokeep.twin.messages import Array, Band, Gradient, Message, Record, Sample


class Watch(Record):
    """Cumulative sums of a sensor's residuals, above and below."""

    above: float = 0
    below: float = 0
    flagged: bool = False


class Step(Record):
    """A final estimate, by material."""

    inlet: Array
    deviation: Array
    exits: Array  # (exits, materials)
    shares: Array


class Span(Record):
    """The kilograms of some materials that a stretch of belt carried."""

    start: float
    end: float
    masses: dict[str, Band]


class Sight(Record):
    """A camera's own."""

    model: str  # the file in use
    base: str  # the one from which the open lesson starts
    spans: list[Span] = []  # of that lesson
    taught: int = 0  # how many of them the model in use has learned
    heard: float = 0  # when the last of them came in
    weighed: dict[str, tuple[float, float]] = {}  # by class: kilograms, and the detections in them
    seen: dict[int, list[tuple[str, tuple[float, float, float, float]]]] = {}  # the last frames


class Residual(Record):
    """Of one step: what went in, and what the exits say came out, as a likelihood."""

    flows: Array
    set_points: dict[str, float]
    information: Array
    precision: Array


class Practice(Record):
    """A learning machine model's own."""

    weights: str  # the file in use
    base: str  # the one from which the open lesson starts
    residuals: list[Residual] = []  # of that lesson
    taught: int = 0


class State(Record):
    version: Literal[1] = 1
    setup: str  # all of the plant file that the arrays' shapes depend on
    run: str = ""
    former_runs: list[str] = []  # whose late messages are ignored
    period: int | None = None  # the last that was finished
    age: int = 0  # in periods
    materials: list[str] = []
    settled: int = 0  # the age from which all nodes know these materials
    heard_of: list[str] = []  # materials to take up in the next period
    flows: Array  # (steps, materials): the last estimate of the inlet
    slow_mean: Array  # a feed's levels; or offsets of the model's log-odds, (exits, materials)
    slow_covariance: Array
    forecasts: list[Message] = []  # the last from each inlet, moved on to this period
    set_points: dict[str, float] = {}  # as the node wants them
    applied: dict[int, dict[str, float]] = {}  # as they were, by step
    scale: dict[float, float] = {}  # readings, by time
    camera: dict[float, dict[str, float]] = {}
    watches: dict[str, Watch] = {}
    scores: Array | None = None  # running ones, of the ways in which the exits may be off
    history: dict[int, Step] = {}
    samples: list[Sample] = []  # waiting for their span's estimates
    used: list[str] = []  # the sources of gradients that were applied
    outbox: dict[int, list[Gradient]] = {}  # by inlet: of samples, until that node is heard again
    sight: Sight | None = None
    practice: Practice | None = None

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json())

    @classmethod
    def load(cls, path: Path, setup: str) -> "State":
        text = read_text(path)
        with validating(f"{path}: damaged or of a newer orthokeep; remove it to start afresh"):
            state = cls.model_validate_json(text)
        if json.loads(state.setup) != json.loads(setup):
            raise InputError(
                f"{path}: is the state of a node with other exits, set-points or time steps; "
                "remove it to start afresh"
            )
        return state

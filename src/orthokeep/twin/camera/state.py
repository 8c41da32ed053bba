"""What a camera's parts keep. It is apart from them, so that a checkpoint needs no `vision`."""

from typing import NamedTuple

from orthokeep.twin.messages import Band, Record


class Span(Record):
    """The kilograms of some materials that a stretch of belt carried."""

    start: float
    end: float
    masses: dict[str, Band]


class CameraSensorState(Record):
    model: str  # the detector's file in use
    # Both are by material, and have last the objects that were found in a frame of each second.
    weighed: dict[str, tuple[float, float]] = {}  # with their kilograms
    turnover: dict[str, tuple[float, float]] = {}  # with the objects that were counted, lately


class CameraLearningState(Record):
    base: str  # the detector's file from which the open lesson starts
    spans: list[Span] = []  # of that lesson
    taught: int = 0  # how many of them the detector in use has learned
    heard: float = 0  # when the last of them came in


class CameraState(NamedTuple):
    sensor: CameraSensorState
    learning: CameraLearningState

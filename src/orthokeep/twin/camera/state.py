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
    weighed: dict[str, tuple[float, float]] = {}  # by material: kilograms, and the objects in them
    turnover: tuple[float, float] = (0, 0)  # objects lately: counted, and in a frame of each second


class CameraLearningState(Record):
    base: str  # the detector's file from which the open lesson starts
    spans: list[Span] = []  # of that lesson
    taught: int = 0  # how many of them the detector in use has learned
    heard: float = 0  # when the last of them came in


class CameraState(NamedTuple):
    sensor: CameraSensorState
    learning: CameraLearningState

"""What is said of a lesson, as the commands return it and as a model's history stores it."""

from typing import Literal

from pydantic import ConfigDict, with_config
from typing_extensions import NotRequired, TypedDict

from orthokeep.errors import printable

# `text` is a sentence. The class is None if the doubt is of the images alone.
DoubtKind = Literal["harm", "lookalike", "boxes", "fit", "pictures"]
Doubt = TypedDict("Doubt", {"class": str | None, "text": str, "kind": NotRequired[DoubtKind]})


class Quality(TypedDict):
    """How well a class was learned, judged on images that had not been learned from."""

    f1: float
    low: float  # with `high`, the range in which the F1 on fresh images is likely to lie
    high: float
    objects: int  # on which it was judged
    more_labels_help: bool


class Changes(TypedDict):
    """An old class's sure detections in all the frames, but for changes that labels ask for."""

    before: int  # the sum of the next three
    kept: int
    lost: int
    renamed: int
    new: int


@with_config(ConfigDict(extra="allow"))  # Version 1 of a history has two more figures.
class Estimate(TypedDict):
    classes: dict[str, float]  # the likely drop in F1, for each class of which something is known


class Measured(TypedDict):
    before: float
    after: float


class Check(Measured):
    """The mean F1 of the old classes, and each one's."""

    classes: dict[str, Measured]


class Review(TypedDict):
    quality: dict[str, Quality | None]  # of each new class; None if it has too few images
    changes: dict[str, Changes | None]  # of each old class; None if no frame showed it
    asked: dict[str, int]  # the sure detections that went or were renamed, as the labels asked
    estimate: Estimate
    check: Check | None
    doubts: list[Doubt]


class Change(TypedDict):
    command: Literal["learn", "classes", "merge"]
    text: str  # what was done, in a sentence
    data: str | None  # the data set, as it was given
    images: list[str]  # their paths within it
    new_classes: list[str]
    objects: dict[str, int]  # labelled, by class
    review: Review | None
    joined: list[str]  # the ids of the lessons that a merge has brought in


class Entry(Change):
    id: str  # of the model after it: a digest of its weights, classes and thresholds
    parent: str  # that of the model before it
    time: str  # ISO 8601, in UTC


def edit(command: Literal["classes", "merge"], text: str) -> Change:
    """A change that used no image."""
    return {
        "command": command,
        "text": printable(text),
        "data": None,
        "images": [],
        "new_classes": [],
        "objects": {},
        "review": None,
        "joined": [],
    }

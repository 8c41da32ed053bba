"""A model's outputs, and the classes that it reports.

Merging or removing a class keeps its output in the network, since two rows of weights cannot be
joined, and a removed class's objects must not go to the next best class. Such an output is spare,
and has a mark in front of its name.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from orthokeep.errors import InputError
from orthokeep.vision.data.boxes import Detections

MERGED = "(merged into) "  # and then the class under which its detections are reported
REMOVED = "(removed) "  # and then the name that it had

BIAS_OFFSET = 4.0  # how far a new class's logit starts below the average class's
DISABLED_LOGIT = -1000.0  # of an output that is never to be chosen


def is_spare(output: str) -> bool:
    return output.startswith((MERGED, REMOVED))


def reported(outputs: Sequence[str]) -> list[str]:
    return [name for name in outputs if not is_spare(name)]


def library_names(outputs: Sequence[str]) -> list[str]:
    """For another library's file, in which two outputs simply share a name."""
    return [name.removeprefix(MERGED) for name in outputs]


def outputs_named(names: Sequence[str]) -> list[str]:
    """From such a file."""
    return [name if names.index(name) == n else MERGED + name for n, name in enumerate(names)]


def destinations(outputs: Sequence[str]) -> NDArray[np.int64]:
    """For each output, the one that takes its detections: itself, unless it was merged."""
    return np.array(_places(tuple(outputs))[0], np.int64)


def class_ids(outputs: Sequence[str]) -> NDArray[np.int64]:
    """For each output, its index among the reported classes, or −1 if it was removed."""
    return np.array(_places(tuple(outputs))[1], np.int64)


@lru_cache(16)  # Every frame asks several times.
def _places(outputs: tuple[str, ...]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    targets = [
        outputs.index(name.removeprefix(MERGED)) if name.startswith(MERGED) else index
        for index, name in enumerate(outputs)
    ]
    own = ~np.array([*map(is_spare, outputs)], bool)
    return np.array(targets, np.int64), np.where(own, own.cumsum() - 1, -1)[targets]


def pooling_matrix(outputs: Sequence[str]) -> NDArray[np.float32]:
    """Probabilities times this give a merged output's share to its class. A product exports."""
    return np.eye(len(outputs), dtype=np.float32)[destinations(outputs)]


def named(found: Detections, outputs: Sequence[str]) -> Detections:
    """As a user gets them, with indices among the reported classes."""
    classes = class_ids(outputs)[found.classes]
    return Detections(found.boxes, classes, found.scores, reported(outputs))


def output_names(count: int, given: Sequence[str] | None, own: Sequence[str] = ()) -> list[str]:
    """For `count` class outputs: the names given, or else the model's own, or else numbers."""
    if given is None:
        return list(own) if len(own) == count else [str(index) for index in range(count)]
    if isinstance(given, str) or len(given) != count:
        raise InputError(
            f"the model has {count} class outputs, but {len(given)} classes are named; give a "
            "name for each output, also for a detector's background"
        )
    return list(given)

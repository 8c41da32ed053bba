"""A data set's splits: their names, and what a format finds of each before it is read."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

from orthokeep.vision.data.directories import subfolders
from orthokeep.vision.data.images import RareImageError
from orthokeep.vision.data.sample import Sample

T = TypeVar("T")

WHOLE = "all"  # the name of the only split of a data set that has none
USUAL = ("train", "val", "test")

_ALIASES = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}
_IN_A_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|test)(?![a-z])")


class Split(NamedTuple):
    read: Callable[[], list[Sample]]
    files: Callable[[], Iterable[Path]]  # its images and labels, found without opening an image


Splits = dict[str, Split]


def canonical(split: str) -> str:
    return _ALIASES.get(split.lower(), split.lower())


def split_in(name: str) -> str | None:
    """The one that a name such as instances_train2017 speaks of."""
    named = _IN_A_NAME.search(name.lower())
    return named[0] if named else None


def split_folders(root: Path) -> list[Path]:
    return [one for one in subfolders(root) if canonical(one.name) in USUAL]


def joined(splits: Iterable[tuple[str, Split]]) -> Splits:
    """Those of one name become one."""
    groups: dict[str, list[Split]] = {}
    for name, split in splits:
        groups.setdefault(canonical(name), []).append(split)
    return {name: _as_one(own) for name, own in groups.items()}


def _as_one(parts: list[Split]) -> Split:
    return Split(
        lambda: [sample for one in parts for sample in one.read()],
        lambda: chain.from_iterable(one.files() for one in parts),
    )


def readable(read: Callable[[T], Sample | None], items: Iterable[T]) -> list[Sample]:
    """What is left out here is counted later, as are all files that no sample has used."""
    samples: list[Sample] = []
    for item in items:
        with suppress(RareImageError):
            samples += filter(None, [read(item)])
    return samples

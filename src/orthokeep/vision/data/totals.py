"""A totals file: counts or masses for groups of images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from orthokeep.errors import InputError, warn
from orthokeep.io.tables import Row, Table, read_table
from orthokeep.vision.data import Sample, accounting
from orthokeep.vision.data.directories import in_natural_order
from orthokeep.vision.data.formats.folders import unlabelled
from orthokeep.vision.data.images import SUFFIXES, images_in
from orthokeep.vision.data.sample import class_name

_WEIGHING_NOISE = 0.05
_UNBELIEVABLE = 5  # times the median for an image
_LEAST_TO_COMPARE = 4  # groups


class Total(NamedTuple):
    amount: float
    deviation: float = 0.0


@dataclass(frozen=True)
class Group:
    images: list[Sample]
    totals: Mapping[str, Total]  # of a class that is not named, nothing is known
    counted: bool  # or else weighed, and the mass of one object is found too


@dataclass
class _Rows:
    images: list[Path]
    counted: bool
    totals: dict[str, Total] = field(default_factory=dict)


def read_totals(path: Path, folder: Path) -> list[Group]:
    """The globs are matched in `folder`."""
    if not folder.is_dir():
        raise InputError(f"{folder}: not a folder")
    table, groups = read_table(path, ["images", "class"]), dict[str, _Rows]()
    for row in table.rows:
        if len(given := [key for key in ("count", "mass") if row.cells.get(key)]) != 1:
            raise table.error(row, "give either a count or a mass")
        glob, counted = table.text(row, "images"), "count" in given
        name = class_name(table.text(row, "class"))
        if (amount := table.number(row, given[0])) < 0:
            raise table.error(row, f"{given[0]} is below zero")
        if glob not in groups:
            images = _matches(table, row, folder, glob)
            if other := next((g for g, own in groups.items() if {*own.images} & {*images}), None):
                raise table.error(row, f"{glob} has images of {other}; groups must not overlap")
            groups[glob] = _Rows(images, counted)
        if name in groups[glob].totals or groups[glob].counted != counted:
            raise table.error(row, f"{glob} has {name} twice, or both counts and masses")
        groups[glob].totals[name] = Total(amount, 0 if counted else _WEIGHING_NOISE * amount)
    read = {glob: unlabelled(own.images) for glob, own in groups.items()}
    pictures = accounting.files_under(folder, labels=False)
    unused = accounting.without(pictures, (one.image for own in read.values() for one in own))
    accounting.warn_of_unused(folder, unused, f"in no group of {path.name}")
    believable = _believable(groups, path)
    return [Group(read[glob], groups[glob].totals, groups[glob].counted) for glob in believable]


def _matches(table: Table, row: Row, folder: Path, glob: str) -> list[Path]:
    pattern = PureWindowsPath(glob)  # splits at either kind of slash
    try:
        if pattern.anchor or ".." in pattern.parts:
            raise ValueError(f"it must lie within {folder}")
        found = list(folder.glob(pattern.as_posix()))
    except (ValueError, IndexError) as error:
        raise table.error(row, f"{glob} is no glob: {error}") from error
    images = {one for one in found if one.suffix.lower() in SUFFIXES and one.name[0] != "."}
    images.update(one for place in found if place.is_dir() for one in images_in(place, deep=True))
    if not images:
        raise table.error(row, f"{glob} matches no image in {folder}")
    return in_natural_order(images)


def _believable(groups: dict[str, _Rows], path: Path) -> list[str]:
    """A mass that is far above the other groups' has likely been mistyped."""
    doubted = set()
    for name in sorted({name for own in groups.values() for name in own.totals}):
        each = {
            glob: own.totals[name].amount / len(own.images)
            for glob, own in groups.items()
            if not own.counted and name in own.totals and own.totals[name].amount
        }
        if len(each) >= _LEAST_TO_COMPARE:
            usual = sorted(each.values())[len(each) // 2]
            for glob in (glob for glob, mass in each.items() if mass > _UNBELIEVABLE * usual):
                times = f"{each[glob] / usual:.0f} times the usual mass of {name}"
                warn(f"{path}: skipped {glob}, which has {times}")
                doubted.add(glob)
    return [glob for glob in groups if glob not in doubted]

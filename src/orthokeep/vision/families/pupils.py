"""Copies of one model that have had lessons, and are to be joined."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from orthokeep.arrays import Array

Placement = Mapping[str, Array]  # by a weight's name, the input channels that are one pupil's
Family = TypeVar("Family", covariant=True)


@dataclass(frozen=True)
class Pupil(Generic[Family]):
    """A copy of the base model that has had lessons."""

    adapter: Family
    known: int  # how many outputs the base has, which are its first
    outputs: list[int]  # where each of its own lies in the joined model
    share: float  # of its change in the weights that all classes use


def shares(taught: Sequence[Collection[str]]) -> list[float]:
    """Pupils of one class have each made the whole change, so theirs are averaged.

    The changes for different classes add up. Lessons with no labels count as one class.
    """
    each = [set(names) or {""} for names in taught]
    pupils = Counter(name for names in each for name in names)
    return [1 / max(pupils[name] for name in names) for names in each]

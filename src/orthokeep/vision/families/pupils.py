"""Copies of one model that have had lessons, and are to be joined."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from orthokeep.core.memory.memory import Memory

Family = TypeVar("Family", covariant=True)


@dataclass(frozen=True)
class Pupil(Generic[Family]):
    """A copy of the base model that has had lessons."""

    adapter: Family
    memory: Memory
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

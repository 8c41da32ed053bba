from typing import Generic

from typing_extensions import NamedTuple

from orthokeep.vision.discovery.search import Key, Match

LEAST_FRAMES = 30


class Group(NamedTuple, Generic[Key]):
    objects: list[Match[Key]]
    taken_for: str | None
    notable: bool


class Discovery(NamedTuple, Generic[Key]):
    new: bool
    groups: list[Group[Key]]


def discovery_in(looks, statistics):
    return Discovery(False, [])

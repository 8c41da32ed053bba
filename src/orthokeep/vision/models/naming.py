"""The stored section for what a network's own format has no place for: spare outputs, and the
thresholds of single classes."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field

from orthokeep.errors import InputError, validating
from orthokeep.io.tensorfile import Section
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.runtime.outputs import MERGED, is_spare, reported

_SECTION, _VERSION = "outputs", 1
VERSIONS = {_SECTION: _VERSION}


class _Header(BaseModel):
    names: list[str]
    thresholds: dict[str, Annotated[float, Field(ge=0, le=1)]]


def sections_of(adapter: BaseAdapter) -> dict[str, Section]:
    if not adapter.own_thresholds and not any(map(is_spare, adapter.classes)):
        return {}
    header = _Header(names=adapter.classes, thresholds=dict(adapter.own_thresholds))
    return {_SECTION: Section(_VERSION, header.model_dump(), {})}


def apply(adapter: BaseAdapter, sections: Mapping[str, Section], source: object) -> None:
    if _SECTION not in sections:
        return
    with validating(source):
        header = _Header.model_validate(sections[_SECTION].header)
    targets = {name.removeprefix(MERGED) for name in header.names if name.startswith(MERGED)}
    known = set(reported(header.names))
    if len(header.names) != len(adapter.classes) or {*targets, *header.thresholds} - known:
        raise InputError(f"{source}: damaged: its list of outputs does not fit its network")
    adapter.classes, adapter.own_thresholds = header.names, header.thresholds

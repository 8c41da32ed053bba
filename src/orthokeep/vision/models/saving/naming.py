"""What a network's own format has no place for: spare outputs, and single classes' thresholds.

They are a section of our state. Another library's file also gets them as a stamp, so that it
detects alike without that state, and shows that it has had a lesson.
"""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, Field

from orthokeep.errors import InputError, validating
from orthokeep.io.tensorfile import Section
from orthokeep.vision.models.outputs import MERGED, is_spare, library_names, reported
from orthokeep.vision.models.protocols import NativeFormat, Predictor

_SECTION, _VERSION = "outputs", 1
VERSIONS = {_SECTION: _VERSION}


class _Header(BaseModel):
    names: list[str]
    thresholds: dict[str, Annotated[float, Field(ge=0, le=1)]]


def sections_of(adapter: Predictor) -> dict[str, Section]:
    if not adapter.class_thresholds and not any(map(is_spare, adapter.classes)):
        return {}
    header = _Header(names=adapter.classes, thresholds=dict(adapter.class_thresholds))
    return {_SECTION: Section(_VERSION, header.model_dump(), {})}


def stamp_of(adapter: Predictor) -> str:
    return _Header(
        names=adapter.classes, thresholds=dict(adapter.class_thresholds)
    ).model_dump_json()


def apply_stamp(adapter: Predictor, source: object) -> None:
    """Unless the classes have been changed in the model's own library since."""
    if not isinstance(adapter, NativeFormat) or adapter.stamp is None:
        return
    with validating(source):
        header = _Header.model_validate_json(adapter.stamp)
    names = library_names(header.names)
    if len(names) == len(adapter.classes) and all(map(str.startswith, adapter.classes, names)):
        apply(adapter, {_SECTION: Section(_VERSION, header.model_dump(), {})}, source)


def apply(adapter: Predictor, sections: Mapping[str, Section], source: object) -> None:
    if _SECTION not in sections:
        return
    with validating(source):
        header = _Header.model_validate(sections[_SECTION].header)
    targets = {name.removeprefix(MERGED) for name in header.names if name.startswith(MERGED)}
    known = set(reported(header.names))
    if len(header.names) != len(adapter.classes) or {*targets, *header.thresholds} - known:
        raise InputError(f"{source}: damaged: its list of outputs does not fit its network")
    adapter.classes, adapter.class_thresholds = header.names, header.thresholds

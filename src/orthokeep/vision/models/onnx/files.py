"""Reading an ONNX file, and the metadata that `export` wrote."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto
from pydantic import BaseModel, Field, PositiveInt

from orthokeep.errors import InputError
from orthokeep.vision.defaults import LARGEST_IMAGE_SIZE
from orthokeep.vision.models.onnx.graphs import VERSION
from orthokeep.vision.models.onnx.preparation import Preparation

Share = Annotated[float, Field(ge=0, le=1)]


class Metadata(BaseModel):
    """Of every export. A classifier has a `preparation`, and a detector the two before it."""

    classes: Annotated[list[str], Field(min_length=1)]
    thresholds: dict[str, Share] = {}
    threshold: Share = 0.0
    image_size: Annotated[PositiveInt, Field(le=LARGEST_IMAGE_SIZE)] = 1
    preparation: Preparation | None = None
    stamp: str | None = None  # of a learnable one that has had a lesson

    @property
    def side(self) -> int:
        return self.preparation.input_size[1] if self.preparation else self.image_size


_KEYS = {"version", "learnable", *Metadata.model_fields}


def read(path: Path) -> ModelProto:
    if not path.is_file():
        raise InputError("is a folder" if path.is_dir() else "no such file")
    return parsed(path.read_bytes())


def own_metadata(written: Mapping[str, str]) -> dict[str, Any]:
    try:
        metadata = {key: json.loads(value) for key, value in written.items() if key in _KEYS}
    except json.JSONDecodeError:
        metadata = {}
    if not metadata.keys() >= {"version", "classes"}:
        raise InputError("is cut off, or was not written by `orthokeep export` or by Ultralytics")
    check_version("ONNX metadata", metadata["version"], VERSION)
    return metadata


def check_version(name: str, version: object, newest: int) -> None:
    if version not in range(1, newest + 1):
        raise InputError(
            f"has {name} format version {version}, and this orthokeep reads up to version "
            f"{newest}; upgrade orthokeep"
        )


def parsed(content: bytes) -> ModelProto:
    """A graph that would have the runtime read other files is refused."""
    try:
        model = onnx.load_from_string(content)
    except DecodeError as error:
        raise InputError("cut off, damaged or not ONNX") from error
    if _reaches_outside(model):
        raise InputError("keeps weights in other files, which are not read; save it as one file")
    return model


def _reaches_outside(message: Any) -> bool:
    if isinstance(message, onnx.TensorProto):
        return message.data_location == onnx.TensorProto.EXTERNAL
    if isinstance(message, onnx.ValueInfoProto):
        return False
    inner = (value for field, value in message.ListFields() if field.message_type)
    return any(
        _reaches_outside(one)
        for value in inner
        for one in ([value] if hasattr(value, "ListFields") else value)
    )

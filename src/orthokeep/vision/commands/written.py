"""What every command that writes a model reports."""

from typing import TypedDict

from orthokeep.vision.models.model import Model


class Written(TypedDict):
    classes: list[str]
    images: int
    method: str
    memory_bytes: int


def written(model: Model, images: int) -> Written:
    memory = model.required_memory
    return {
        "classes": model.classes,
        "images": images,
        "method": memory.method,
        "memory_bytes": memory.nbytes,
    }

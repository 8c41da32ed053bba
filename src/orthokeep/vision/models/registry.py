"""Finding the PyTorch family of a model or a file. A family enters by its `@register`."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from orthokeep.errors import InputError
from orthokeep.vision.defaults import LARGEST_IMAGE_SIZE
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.models.pytorch.adapter import Adapter, FromFile, FromModel
from orthokeep.vision.models.pytorch.tensors import Transform

Family = TypeVar("Family", bound=type[Adapter])

_MODULES = (
    "classifier.classifier",
    "detr.adapter",
    "own.basic",
    "own.detector",
    "torchvision",
    "yolo.adapter",
)

_registered: list[type[Adapter]] = []


def register(family: Family) -> Family:
    _registered.append(family)
    return family


@cache
def families() -> list[type[Adapter]]:
    """Classifiers come last, since any network may be one."""
    for module in _MODULES:
        import_module(f"{__package__}.{module}")
    return sorted(_registered, key=lambda family: (not family.traits.has_boxes, family.__name__))


def family_of_file(path: Path) -> type[FromFile] | None:
    """The family whose library saved it, if it is not one of our own files."""
    readers = (one for one in families() if issubclass(one, FromFile))
    return next((one for one in readers if one.recognises_file(path)), None)


def adapted(
    model: Any, classes: Sequence[str] | None = None, transform: Transform | None = None
) -> Adapter:
    """An adapter on a copy of a model that is held in Python."""
    wrappers = (one for one in families() if issubclass(one, FromModel))
    if isinstance(model, Predictor):
        adapter = Adapter.of(model).copy()
    elif family := next((one for one in wrappers if one.recognises_model(model)), None):
        adapter = family.from_model(model, classes, transform)
    else:
        raise InputError(f"a model is a path or a PyTorch model, not {type(model).__name__}")
    if transform and adapter.traits.has_boxes:
        raise InputError("a transform is for a classifier; a detector prepares its own images")
    if any(parameter.dtype.itemsize != 4 for parameter in adapter.model.parameters()):
        raise InputError("the model must be in float32; call model.float() first")
    return ready(adapter)


def ready(adapter: Adapter) -> Adapter:
    """In evaluation mode, with gradients only for the parts that learn."""
    if adapter.traits.has_boxes and (size := adapter.network_summary()[1]) > LARGEST_IMAGE_SIZE:
        raise InputError(f"its image size is {size}, and the limit is {LARGEST_IMAGE_SIZE}")
    adapter.model.eval().requires_grad_(False)
    for part in adapter.learning():
        part.requires_grad_()
    return adapter

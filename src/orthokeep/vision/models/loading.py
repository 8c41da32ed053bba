"""From whatever a user gives as a model to a `Model`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Union

from orthokeep.core.memory.memory import Memory, header_of
from orthokeep.errors import InputError, warn
from orthokeep.io.files import StrPath
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Predictor, Steppable
from orthokeep.vision.models.saving.side_file import StaleStateError

if TYPE_CHECKING:
    from torch import nn

    from orthokeep.vision.models.pytorch.tensors import Transform

Held = Union["nn.Module", Predictor]  # a model in Python
ModelSource = Union[StrPath, Held, Model]  # noqa: UP007


def load_model(
    model: ModelSource,
    *,
    classes: Sequence[str] | None = None,
    transform: "Transform | None" = None,
    memory: Memory | None = None,
    like: Held | Model | None = None,
    device: str | None = None,
) -> Model:
    """Open a model once, to call it on frames or to give it to any command.

    Args:
        model: Our own file or its ONNX export, an Ultralytics `.pt`, a timm or transformers folder,
            a name on the Hugging Face hub, or a model or an `Adapter` in Python, which is copied.
        classes: For a model in Python, a name for each of its outputs, in order.
        transform: For a classifier in Python, its own way from a PIL image to its input.
        memory: For a model in Python, what `remember` returned.
        like: For a file that holds only weights, the model from which it was learned.
    """
    if not (path := path_of(model)):
        return open_model(model, device, classes=classes, transform=transform, memory=memory)
    if classes or transform or memory:
        raise InputError(f"{path}: classes, transform and memory are for a model in Python")
    network = None if like is None else open_model(like).adapter
    loaded = Model.load(path, device, network, with_memory=False)
    try:
        return loaded.with_state_of(path)
    except StaleStateError as error:  # detecting needs no memory
        warn(f"the model is opened without its memory: {error}")
        return loaded


def open_model(
    model: ModelSource,
    device: str | None = None,
    *,
    classes: Sequence[str] | None = None,
    transform: "Transform | None" = None,
    memory: Memory | None = None,
    with_memory: bool = True,
) -> Model:
    """For the commands. A model in Python stays on its device unless one is named."""
    if path := path_of(model):
        return Model.load(path, device, with_memory=with_memory)
    if isinstance(model, Model):
        opened = replace(model, adapter=model.adapter.copy()) if device or memory else model
    else:
        from orthokeep.vision.models.registry import adapted  # which imports torch

        opened = Model(adapted(model, classes or (memory and memory.classes) or None, transform))
    if device:
        opened.adapter.move_to(device)
    return _with_memory(opened, memory) if memory else opened


def path_of(model: object) -> Path | None:
    return Path(model) if isinstance(model, str | os.PathLike) else None


def name_of(model: object) -> str:
    """For a message."""
    return str(path_of(model) or "the model")


def _with_memory(model: Model, memory: Memory) -> Model:
    """Only what the memory protects may learn. Another model's memory is refused."""
    model, adapter = replace(model, memory=memory), Steppable.of(model.adapter)
    count = len(adapter.classes)
    remembered = len(model.statistics.counts) if model.statistics else len(memory.classes) or count
    if remembered != count:
        raise InputError(
            f"the memory is of a model with {remembered} class outputs, and this one has {count}; "
            "after add_classes, bring it up to date with remember(..., previous=memory)"
        )
    if not model.statistics_fit():
        raise InputError("the memory is of another model: its class statistics do not fit")
    if model.statistics and not header_of(memory).layers:  # It is solved, and takes no steps.
        return model
    if memory.method != "input" and any(len(one.weight) > count for one in adapter.class_layers()):
        raise InputError(
            f"a {memory.method} memory cannot follow class rows that repeat for each anchor; make "
            "one with the method auto or input"
        )
    protected = header_of(memory).parameter_names()
    needed = [layer.weight for layer in adapter.class_layers() if layer.weight.requires_grad]
    for name, parameter in adapter.model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name in protected)
    if not all(weight.requires_grad for weight in needed):
        raise InputError("the memory is of another model, or was made with the class layer frozen")
    return model

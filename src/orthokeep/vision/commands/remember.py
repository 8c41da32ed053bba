"""`remember`: a memory for a model that is already trained."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, overload

from orthokeep.core.memory.memory import Memory, header_of, statistics_in
from orthokeep.core.memory.settings import Settings, resolve
from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath, locked
from orthokeep.vision.commands.written import Written, written
from orthokeep.vision.data import DataSet, class_names, spread
from orthokeep.vision.learning import class_head
from orthokeep.vision.learning.memory import make_memory, memory_settings, remembering
from orthokeep.vision.learning.targets.new_images import NewImages
from orthokeep.vision.learning.targets.old_images import read_old_images
from orthokeep.vision.learning.targets.pseudo_labels import pseudo_labelled
from orthokeep.vision.models.loading import Held, ModelSource, open_model, path_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import output_names
from orthokeep.vision.models.protocols import NativeFormat, Predictor
from orthokeep.vision.models.saving import side_file, storage
from orthokeep.vision.runtime import seeded

if TYPE_CHECKING:
    from orthokeep.vision.models.pytorch.tensors import Transform


class Remembered(Written):
    self_labelled: bool  # the images had no labels, and the model's predictions served


@overload
def remember(
    model: ModelSource,
    data: StrPath,
    out: StrPath,
    *,
    classes: Sequence[str] | None = None,
    transform: "Transform | None" = None,
    method: str | None = None,
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Remembered: ...


@overload
def remember(
    model: Held | Model,
    data: StrPath,
    *,
    classes: Sequence[str] | None = None,
    transform: "Transform | None" = None,
    previous: Memory | None = None,
    method: str | None = None,
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Memory: ...


def remember(
    model: ModelSource,
    data: StrPath,
    out: StrPath | None = None,
    *,
    classes: Sequence[str] | None = None,
    transform: "Transform | None" = None,
    previous: Memory | None = None,
    method: str | None = None,
    budget: int | str | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Remembered | Memory:
    """Make a model's memory from the training split of `data`. The weights stay the same.

    If the images have no labels, the model's own predictions serve. The model is written to `out`
    with its new memory, whose method and budget are by default the old one's. For a model in
    Python, `out` can be left out, and the memory is then returned, for `add_classes`.

    Args:
        classes: For a model in Python, a name for each of its outputs, in order.
        transform: For a classifier in Python, its own way from a PIL image to its input.
        previous: The memory that `add_classes` was given, to bring it up to date with `data`.
    """
    path = path_of(model)
    if path and (out is None or classes or transform or previous):
        raise InputError("a model file needs out, and takes no classes, transform or previous")
    if previous and out is not None:
        raise InputError("with previous, the memory is returned; call save on it")
    with nullcontext() if out is None else locked(Path(out)), ExitStack() as stack:
        old = open_model(model, device, classes=classes, transform=transform, with_memory=False)
        adapter = old.adapter
        stack.enter_context(seeded(seed))
        if previous:
            if not classes and not isinstance(model, Predictor | Model):
                adapter.classes = _names_after_a_lesson(previous.classes, adapter.classes, data)
            settings = resolve(method or "auto", header_of(previous).settings, budget=budget)
            return _updated(previous, adapter, data, settings)
        if path:
            # This is the way to replace a stale memory, or with a method a damaged one.
            try:
                # On a copy, in which an earlier release's memory may freeze some layers.
                stored = replace(old, adapter=adapter.copy()).with_state_of(path)
                old = replace(stored, adapter=adapter)
            except InputError as error:
                if not method and not isinstance(error, side_file.StaleStateError):
                    raise
                warn(f"starting with no history, since the stored state cannot be used: {error}")
        if out is not None:
            storage.check_destination(old.editable, Path(out))
        if method is None and old.memory:
            own = header_of(old.memory).settings
            method, budget = own.method, budget or own.budget
        settings = memory_settings(method or "auto", budget, old.schedule)
        samples, self_labelled = read_old_images(adapter, data)
        new = remembering(old, samples, settings, self_labelled=self_labelled, named=out is None)
        if out is None:
            return new.required_memory
        if isinstance(adapter, NativeFormat) and path and path.resolve() == Path(out).resolve():
            side_file.write(path, path, new.state(), {}, whole_name=adapter.shares_its_stem)
        else:
            new.save(out)
    return {**written(new, len(spread(samples, settings.samples))), "self_labelled": self_labelled}


def _updated(previous: Memory, adapter: Predictor, data: StrPath, settings: Settings) -> Memory:
    """With the images that `add_classes` has learned, as one more task."""
    images = NewImages.read(adapter, data, labels="new")
    if images.new:
        raise InputError(f"{data}: the model has no output for {listing(images.new)}")
    samples = pseudo_labelled(adapter, images.samples, images.unlabelled)
    statistics = class_head.updated(adapter, samples, statistics_in(previous))
    return make_memory(
        adapter, samples, settings, previous=previous, statistics=statistics, named=True
    )


def _names_after_a_lesson(known: Sequence[str], own: list[str], data: StrPath) -> list[str]:
    """The `known` names and the new ones in `data`. The model calls its outputs `own`."""
    new = [name for name in class_names(DataSet(data).training()) if name not in known]
    return output_names(len(own), [*(known or own[: len(own) - len(new)]), *new])

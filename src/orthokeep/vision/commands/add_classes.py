"""`remember` and `add_classes` for a model that the user holds in Python."""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from orthokeep.core.memory.memory import Memory, header_of, statistics_in
from orthokeep.core.memory.settings import Settings
from orthokeep.core.modes import unwrapped
from orthokeep.errors import InputError, listing, warn
from orthokeep.io.files import StrPath
from orthokeep.vision.data import DataSet, Sample, class_names
from orthokeep.vision.devices import seeded
from orthokeep.vision.families.adapter import Adapter, Solvable
from orthokeep.vision.families.classifier.classifier import Transform
from orthokeep.vision.families.registry import adapted, outputs_of
from orthokeep.vision.head import class_head
from orthokeep.vision.lesson.guard import Checker, allowed_forgetting, estimate
from orthokeep.vision.lesson.lesson import taught
from orthokeep.vision.lesson.memory import memorise
from orthokeep.vision.lesson.new_images import Stream
from orthokeep.vision.lesson.old_images import old_scene, predicted
from orthokeep.vision.model import Model

Given = TypeVar("Given", bound=nn.Module | Adapter)


def add_classes(
    model: Given,
    memory: Memory,
    data: StrPath,
    *,
    classes: Sequence[str] | None = None,
    transform: Transform | None = None,
    labels: str = "auto",
    check: StrPath | None = None,
    max_forgetting: float | None = None,
    seed: int = 0,
) -> Given:
    """A copy of the model with an output for each new class in `data`, in the order of their names.

    It learns as `learn` does. Neither the model nor the memory is changed.

    Args:
        model: A timm or torchvision classifier, FCOS, RetinaNet, Faster R-CNN, or an `Adapter`.
        data: A folder for each class, or for a detector a data set with boxes.
        classes: A name for each of the model's outputs, if the memory has none.
        transform: A classifier's own way from a PIL image to its input.
        labels: As for `learn`. Only the new classes need boxes.
        check: A data set on which to measure the old classes' F1, before and after.
        max_forgetting: The most that this F1 may fall, by default 0.05.

    Raises:
        ForgettingError: If it falls further.
    """
    allowed = allowed_forgetting(check, max_forgetting)
    adapter = adapted(model, classes or memory.classes or None, transform)
    _refuse_another_models(memory, adapter)
    old, stream = Model(adapter, memory), Stream.read(adapter, data, labels=labels, seed=seed)
    checker = None if check is None else Checker(check, adapter, allowed)
    with seeded(seed):
        new = taught(old, stream.samples, stream.unlabelled).detector()
    if checker:
        checker.passed(new)
    elif (likely := estimate(old, new)["forgetting"] or 0) > allowed:
        warn(f"the old classes' F1 has likely fallen by {likely:.2f}; measure it with check=")
    if isinstance(model, Adapter):
        _set_up_like(new.model, model.model)
        return new  # type: ignore[return-value]
    return _set_up_like(new.model, unwrapped(model))  # type: ignore[return-value]


def memory_of(
    model: nn.Module | Adapter,
    data: StrPath,
    settings: Settings,
    classes: Sequence[str] | None,
    transform: Transform | None,
    previous: Memory | None,
) -> Memory:
    if previous and not classes and not isinstance(model, Adapter):
        classes = _continued(previous.classes, outputs_of(unwrapped(model)), data)
    adapter = adapted(model, classes, transform)
    statistics = statistics_in(previous) if previous else None
    if previous:
        samples = _as_learned(adapter, data)
        if statistics and isinstance(adapter, Solvable):
            tally = class_head.tally_of(adapter, samples, statistics)
            statistics = tally.statistics(keeps_rows=statistics.keeps_rows)
    else:
        samples, self_labelled = old_scene(adapter, data)
        if isinstance(adapter, Solvable) and settings.method == "input":
            statistics = class_head.remembered(adapter, samples, self_labelled=self_labelled)
    return memorise(
        adapter, samples, settings, previous=previous, statistics=statistics, named=True
    )


def _as_learned(adapter: Adapter, data: StrPath) -> list[Sample]:
    """With the classes that the labels do not name filled in."""
    stream = Stream.read(adapter, data, labels="new")
    if stream.new:
        raise InputError(f"{data}: the model has no output for {listing(stream.new)}")
    return predicted(adapter, stream.samples, stream.unlabelled)


def _continued(known: Sequence[str], outputs: int, data: StrPath) -> list[str]:
    """The names after `add_classes` on `data`."""
    new = [name for name in class_names(DataSet(data).training()) if name not in known]
    known = known or [str(index) for index in range(outputs - len(new))]
    return [*known, *new]


def _refuse_another_models(memory: Memory, adapter: Adapter) -> None:
    statistics, count = statistics_in(memory), len(adapter.classes)
    remembered = len(statistics.counts) if statistics else len(memory.classes) or count
    if remembered != count:
        raise InputError(
            f"the memory is of a model with {remembered} class outputs, and this one has {count}; "
            "after add_classes, bring it up to date with remember(..., previous=memory)"
        )
    if statistics and not (
        isinstance(adapter, Solvable) and statistics.size <= adapter._naming_layer.in_features
    ):
        raise InputError("the memory is of another model: its class statistics do not fit")
    if memory.method != "input" and any(len(one.weight) > count for one in adapter.class_layers()):
        raise InputError(
            f"a {memory.method} memory cannot follow class rows that repeat for each anchor; make "
            "one with the method auto or input"
        )
    protected = header_of(memory).parameter_names()
    for name, parameter in adapter.model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name in protected)
    if not all(layer.weight.requires_grad for layer in adapter.class_layers()):
        raise InputError("the memory is of another model, or was made with the class layer frozen")


def _set_up_like(new: nn.Module, old: nn.Module) -> nn.Module:
    for own, theirs in zip(new.modules(), old.modules(), strict=True):
        own.training = theirs.training
    for parameter, before in zip(new.parameters(), old.parameters(), strict=True):
        parameter.requires_grad_(before.requires_grad)
    return new

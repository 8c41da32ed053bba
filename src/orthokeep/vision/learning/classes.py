"""Renaming, merging and removing a model's classes, and giving them thresholds of their own."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from orthokeep.errors import InputError, listing
from orthokeep.vision.data.sample import class_name, spelling
from orthokeep.vision.learning.targets.new_classes import freed
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import MERGED, REMOVED, is_spare, library_names, reported
from orthokeep.vision.models.protocols import Solvable


def renamed(model: Model, names: Mapping[str, str]) -> Model:
    """All at once, so two may swap. Classes that end up with one name are merged."""
    _require(model, names)
    names = {old: class_name(new) for old, new in names.items()}
    before, thresholds = model.adapter.classes, model.adapter.class_thresholds
    after = [names.get(name, name) for name in library_names(before)]
    spellings = {spelling(name): name for name in reported(after) if name not in names.values()}
    for name in names.values():
        if not name or is_spare(name):
            raise InputError(f"{name!r} cannot be the name of a class")
        if (other := spellings.setdefault(spelling(name), name)) != name:
            raise InputError(f"{name!r} and {other!r} differ only in case; choose one spelling")
    # Of a merged class's outputs, the one that already had its name goes on standing for it.
    order = sorted(range(len(after)), key=lambda n: (is_spare(before[n]), before[n] != after[n]))
    heads = {after[index]: index for index in reversed(order)}
    outputs = [
        MERGED + name if heads[name] != n and (name in names.values() or is_spare(old)) else name
        for n, (old, name) in enumerate(zip(before, after, strict=True))
    ]
    outputs = [
        old if old.startswith(REMOVED) else new for old, new in zip(before, outputs, strict=True)
    ]
    own = {name: thresholds[before[n]] for name, n in heads.items() if before[n] in thresholds}
    return _with_outputs(model, outputs, own)


def without_classes(model: Model, names: Collection[str]) -> Model:
    """A detector that finds objects first and names them afterwards keeps those outputs alive.

    It would otherwise report a removed class's objects as whichever class is the next best.
    """
    _require(model, names)
    if not set(model.adapter.real_classes()).difference(names):
        raise InputError("that would remove every class")
    model = _marked_as_removed(model, names)
    names_afterwards = model.adapter.traits.has_boxes and isinstance(model.adapter, Solvable)
    return model if names_afterwards else freed(model, names)


def ready_to_replace(model: Model, name: str) -> Model:
    """Without a class whose objects a lesson is about to share out among others."""
    _require(model, [name])
    return freed(_marked_as_removed(model, [name]), [name])


def with_thresholds(model: Model, thresholds: Mapping[str, float]) -> Model:
    model.thresholds(thresholds)  # which refuses a wrong name or value
    own = {**model.adapter.class_thresholds, **thresholds}
    own = {name: value for name, value in own.items() if value != model.adapter.threshold}
    return _with_outputs(model, model.adapter.classes, own)


def _marked_as_removed(model: Model, names: Collection[str]) -> Model:
    pairs = zip(model.adapter.classes, library_names(model.adapter.classes), strict=True)
    outputs = [REMOVED + name if name in names else output for output, name in pairs]
    own = {name: one for name, one in model.adapter.class_thresholds.items() if name not in names}
    return _with_outputs(model, outputs, own)


def _with_outputs(model: Model, outputs: list[str], thresholds: dict[str, float]) -> Model:
    adapter = model.editable.copy()
    adapter.name_outputs(outputs)
    adapter.set_thresholds(thresholds)
    return replace(model, adapter=adapter)


def _require(model: Model, names: Collection[str]) -> None:
    if unknown := set(names).difference(model.classes):
        raise InputError(f"has no class {min(unknown)!r}, only {listing(model.classes)}")

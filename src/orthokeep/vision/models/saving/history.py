"""A model's history: an entry for each change, and for the last few, what takes it back.

A step back holds only the tensors that the change replaced, so it never repeats a frozen backbone.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from orthokeep.arrays import Named, digest_of
from orthokeep.errors import InputError, validating, warn
from orthokeep.io.tensorfile import Section
from orthokeep.vision.models.protocols import Editable
from orthokeep.vision.models.saving.records import Change, Entry

DEPTH = 5  # changes that can be taken back

_SECTION, _VERSION = "history", 2
VERSIONS = {_SECTION: _VERSION}
_ID_DIGITS = 12

State = Mapping[str, Section]


@dataclass(frozen=True)
class Earlier:
    """The model before a change."""

    outputs: list[str]
    weights: Named  # only those that the change replaced
    header: dict[str, Any]  # which `Model.save` stores with the weights
    state: State


class _StoredSection(BaseModel):
    version: int
    header: dict[str, Any]
    tensors: list[str]  # One that is not stored is the same as after the change.


class _StoredStep(BaseModel):
    outputs: list[str]
    weights: list[str]
    header: dict[str, Any]
    state: dict[str, _StoredSection]


class _Header(BaseModel):
    entries: list[Entry]
    steps: list[_StoredStep]


@dataclass(frozen=True)
class History:
    entries: tuple[Entry, ...] = ()  # the oldest first
    steps: tuple[Earlier, ...] = ()  # the latest first

    def id_of(self, adapter: Editable) -> str:
        """Of the model whose history this is."""
        return self.entries[-1]["id"] if self.entries else _id_of(adapter)

    def with_entry(
        self,
        change: Change,
        old: Editable,
        state: State,
        header: dict[str, Any],
        new: Editable,
    ) -> "History":
        """`state` and `header` are what was stored beside the weights of `old`."""
        time = datetime.now(timezone.utc).isoformat(timespec="seconds")
        entry: Entry = {"id": _id_of(new), "parent": self.id_of(old), "time": time, **change}
        before, after = old.weights(), new.weights()
        if before.keys() != after.keys():
            warn(f"{type(new).__name__} has gained layers, so this cannot be undone")
            return History((*self.entries, entry))
        step = Earlier(list(old.classes), _differing(before, after), header, state)
        return History((*self.entries, entry), (step, *self.steps)[:DEPTH])

    def without_the_last(self) -> tuple["History", Earlier]:
        if not self.entries:
            raise InputError("has no lesson to undo")
        if not self.steps:
            raise InputError(
                f"cannot go back further: a model keeps only its last {DEPTH} changes, and none "
                "from before an export"
            )
        return replace(self, entries=self.entries[:-1], steps=self.steps[1:]), self.steps[0]

    def sections(self, present: State) -> dict[str, Section]:
        """`present` is all else that is stored beside the weights."""
        if not self.entries:
            return {}
        steps, tensors, later = [], Named(), _flat(present)
        for number, step in enumerate(self.steps):
            own = _flat(step.state)
            stored = _differing(own, later) | {f"weights/{k}": t for k, t in step.weights.items()}
            tensors |= {f"{number}/{key}": tensor for key, tensor in stored.items()}
            state = {
                name: _StoredSection(version=one.version, header=one.header, tensors=[*one.tensors])
                for name, one in step.state.items()
            }
            steps.append(
                _StoredStep(
                    outputs=step.outputs, weights=[*step.weights], header=step.header, state=state
                )
            )
            later = own
        header = {"entries": self.entries, "steps": [one.model_dump() for one in steps]}
        return {_SECTION: Section(_VERSION, header, tensors)}

    @classmethod
    def from_sections(cls, present: State, path: Path) -> "History":
        if not (section := present.get(_SECTION)):
            return cls()
        with validating(path):
            header = _Header.model_validate(_migrated(section))
        steps, later = [], _flat(present)
        for number, step in enumerate(header.steps):
            own = {k.removeprefix(f"{number}/"): t for k, t in section.tensors.items()}
            try:
                steps.append(_earlier(step, later | own))
            except KeyError as error:
                raise InputError(f"{path}: damaged: its history lacks {error}") from error
            later = _flat(steps[-1].state)
        return cls(tuple(header.entries), tuple(steps))


def _migrated(section: Section) -> dict[str, Any]:
    """The reviews of version 1 counted no detections."""
    for entry in section.header.get("entries", ()) if section.version == 1 else ():
        if entry.get("review"):
            entry["review"] |= {"changes": {}, "asked": {}}
    return section.header


def _earlier(step: _StoredStep, tensors: Named) -> Earlier:
    state = {
        name: Section(one.version, one.header, {k: tensors[f"{name}/{k}"] for k in one.tensors})
        for name, one in step.state.items()
    }
    weights = {key: tensors[f"weights/{key}"] for key in step.weights}
    return Earlier(step.outputs, weights, step.header, state)


def _flat(state: State) -> Named:
    return {f"{name}/{key}": t for name, one in state.items() for key, t in one.tensors.items()}


def _differing(tensors: Named, others: Named) -> Named:
    def same(own: NDArray[Any], other: NDArray[Any] | None) -> bool:
        return other is not None and own.dtype == other.dtype and np.array_equal(own, other)

    return {key: own for key, own in tensors.items() if not same(own, others.get(key))}


def _id_of(adapter: Editable) -> str:
    names = json.dumps([adapter.classes, dict(adapter.class_thresholds)], sort_keys=True)
    return sha256(digest_of(adapter.stored_weights()) + names.encode()).hexdigest()[:_ID_DIGITS]

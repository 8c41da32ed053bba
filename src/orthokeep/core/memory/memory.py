"""The memory of a whole model, and its file."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from pydantic import BaseModel, PositiveInt, TypeAdapter
from torch import Tensor

from orthokeep.core.layer import Layer, Shapes
from orthokeep.core.memory import statistics as class_statistics
from orthokeep.core.memory.base import LayerMemory
from orthokeep.core.memory.methods import method_named
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.statistics import Statistics
from orthokeep.core.modes import full_precision
from orthokeep.errors import InputError, listing, validating
from orthokeep.io import tensorfile
from orthokeep.io.files import StrPath

SECTION, _CLASSES = "memory", "classes"
_VERSION = 1
VERSIONS = {
    SECTION: _VERSION,
    _CLASSES: _VERSION,
    class_statistics.SECTION: class_statistics.VERSION,
}
_SETTINGS_BYTES, _ENTRY_BYTES = 400, 110  # in a file's header, at most; an entry places one tensor


class Header(BaseModel, frozen=True):
    """Every parameter that was trainable is in a layer or free."""

    settings: Settings
    tasks: PositiveInt
    layers: dict[str, Layer]
    free: list[str]  # the old loss does not use them

    def parameter_names(self) -> set[str]:
        in_layers = (layer.parameters for layer in self.layers.values())
        return set(self.free).union(*in_layers)


class Memory:
    """What a model must not forget. `remember` makes one, and `load` reads one."""

    def __init__(
        self,
        header: Header,
        states: Mapping[str, LayerMemory],
        statistics: Statistics | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        self._classes = tuple(classes)
        self._statistics = statistics
        self._header = header
        self._states = dict(states)
        self._names = header.parameter_names()

    @property
    def method(self) -> str:
        """The method used, which is never `auto`."""
        return self._header.settings.method

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the model's class outputs, if `orthokeep.vision` made this."""
        return self._classes

    @property
    def nbytes(self) -> int:
        """The size of its tensors. Its file has a header as well."""
        parts = (*self._states.values(), self._statistics)
        return sum(part.nbytes for part in parts if part)

    @torch.no_grad()
    def project(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Shrink the directions that would change the old behaviour, layer by layer.

        `gradients` maps parameter names to tensors and is not changed. A layer's weight and bias
        are projected as one vector, in which a missing one counts as zero.
        """
        if unknown := gradients.keys() - self._names:
            raise InputError(f"the memory has no parameter {listing(sorted(unknown))}")
        result = {name: gradients[name].clone() for name in self._header.free if name in gradients}
        for name, layer in self._header.layers.items():
            if not gradients.keys().isdisjoint(layer.parameters):
                own = {
                    key: gradients[key].to_dense() for key in layer.parameters if key in gradients
                }
                layer, state = self._grown_layer(name, {key: g.shape for key, g in own.items()})
                matrix = layer.join(own)
                with full_precision(state.like.device):
                    projected = state.project(matrix.to(state.like), self._header.settings)
                result |= layer.split(projected.to(matrix))
        return {name: result[name] for name in gradients}

    def save(self, path: StrPath) -> None:
        """Write a safetensors file. If that fails, a file already at `path` stays as it was."""
        tensorfile.write(Path(path), sections_of(self))

    def __repr__(self) -> str:
        return f"<Memory: {self.method}, {len(self._states)} layers, {self.nbytes:,} bytes>"

    def _grown_layer(self, name: str, shapes: Shapes) -> tuple[Layer, LayerMemory]:
        old, state = self._header.layers[name], self._states[name]
        new = old.fitted(shapes)
        return new, (state if new is old else state.grown(old.shape, new.shape))


# The functions below are for the rest of the package. They are not methods, to keep them out of
# the public surface.


def header_of(memory: Memory) -> Header:
    return memory._header


def states_of(memory: Memory) -> dict[str, LayerMemory]:
    return memory._states


def statistics_in(memory: Memory) -> Statistics | None:
    """Only `orthokeep.vision` adds them. A memory made from this one does not inherit them."""
    return memory._statistics


def empty_layers(memory: Memory) -> dict[str, str]:
    """For each, the names of its parameters, since a model that is one layer gives it no name."""
    layers = memory._header.layers
    return {n: " and ".join(layers[n].parameters) for n, s in memory._states.items() if s.empty}


def grown(memory: Memory, shapes: Shapes) -> Memory:
    layers, states = {}, {}
    for name in memory._states:
        layers[name], states[name] = memory._grown_layer(name, shapes)
    return Memory(memory._header.model_copy(update={"layers": layers}), states)


def with_free(memory: Memory, names: Iterable[str]) -> Memory:
    """With more parameters, which need no protection."""
    free = [*memory._header.free, *sorted(set(names) - memory._names)]
    return Memory(memory._header.model_copy(update={"free": free}), memory._states)


def with_classes(memory: Memory, classes: Sequence[str], statistics: Statistics | None) -> Memory:
    return Memory(memory._header, memory._states, statistics, classes)


def retuned(memory: Memory, **settings: float) -> Memory:
    """The same tensors under another value of a setting that did not shape them."""
    changed = memory._header.settings.model_copy(update=settings)
    header = memory._header.model_copy(update={"settings": changed})
    return Memory(header, memory._states, memory._statistics, memory.classes)


def to_section(memory: Memory) -> tensorfile.Section:
    tensors = {
        f"{layer}/{key}": tensor
        for layer, state in memory._states.items()
        for key, tensor in state.tensors().items()
    }
    return tensorfile.Section(_VERSION, memory._header.model_dump(mode="json"), tensors)


def sections_of(memory: Memory) -> dict[str, tensorfile.Section]:
    sections = {SECTION: to_section(memory)}
    if memory._statistics:
        sections[class_statistics.SECTION] = memory._statistics.to_section()
    if memory.classes:
        sections[_CLASSES] = tensorfile.Section(_VERSION, {"names": memory.classes}, {})
    return sections


def header_bytes(memory: Memory) -> int:
    """The most that its file takes beside the tensors, whatever their sizes and the settings."""
    section = to_section(memory)
    text = json.dumps([json.dumps(section.header | {"settings": {}}), *section.tensors])
    return len(text) + _SETTINGS_BYTES + _ENTRY_BYTES * len(section.tensors)


def load(path: StrPath) -> Memory:
    """Read a memory file, or the memory inside a model file."""
    sections = tensorfile.read_all(Path(path), VERSIONS)
    if SECTION not in sections:
        raise InputError(f"{path}: holds no orthokeep {SECTION}")
    return from_sections(sections, path)


def from_sections(sections: Mapping[str, tensorfile.Section], path: object) -> Memory:
    memory, named = from_section(sections[SECTION], path), sections.get(_CLASSES)
    extra = sections.get(class_statistics.SECTION)
    statistics = Statistics.from_section(extra, path) if extra else None
    with validating(path):
        classes = TypeAdapter(list[str]).validate_python(named.header.get("names") if named else [])
    return Memory(memory._header, memory._states, statistics, classes)


def from_section(section: tensorfile.Section, source: object) -> Memory:
    with validating(source):
        header = Header.model_validate(section.header)
    method = method_named(header.settings.method)
    states = {}
    for name, layer in header.layers.items():
        try:
            state = method(**{key: section.tensors[f"{name}/{key}"] for key in method.stored()})
            state.project(state.like.new_zeros(layer.shape), header.settings)
        except (LookupError, RuntimeError, ArithmeticError, ValueError) as error:
            raise InputError(f"{source}: damaged: the memory of {name} does not fit it") from error
        states[name] = state
    return Memory(header, states)

"""The memory of a whole model, and its file."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, PositiveInt, TypeAdapter

from orthokeep.arrays import Array, all_to_torch, to_numpy, zeros
from orthokeep.core.layer import Layer, Shapes
from orthokeep.core.memory import statistics as class_statistics
from orthokeep.core.memory.base import LayerMemory
from orthokeep.core.memory.inputs import InputCovariance
from orthokeep.core.memory.methods import method_named
from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError, listing, validating
from orthokeep.io import tensorfile
from orthokeep.io.files import StrPath

if TYPE_CHECKING:
    from torch import Tensor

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

    def project(self, gradients: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
        """Shrink the directions that would change the old behaviour, layer by layer.

        `gradients` maps parameter names to tensors and is not changed. A layer's weight and bias
        are projected as one vector, in which a missing one counts as zero.
        """
        import torch  # which the rest of this module does without

        from orthokeep.core.modes import full_precision

        def in_its_precision(state: LayerMemory, matrix: "Tensor") -> "Tensor":
            with full_precision(state.like.device):
                return state.project(matrix.to(state.like), self._header.settings).to(matrix)

        if unknown := gradients.keys() - self._names:
            raise InputError(f"the memory has no parameter {listing(sorted(unknown))}")
        free = self._header.free
        with torch.no_grad():
            own = {k: one.clone() if k in free else one.to_dense() for k, one in gradients.items()}
            return own | self._by_layer(own, in_its_precision)

    def _by_layer(
        self, gradients: Mapping[str, Array], project: Callable[[LayerMemory, Array], Array]
    ) -> dict[str, Array]:
        result = dict[str, Array]()
        for name, layer in self._header.layers.items():
            if own := {key: gradients[key] for key in layer.parameters if key in gradients}:
                layer, state = self._grown_layer(name, {key: g.shape for key, g in own.items()})
                projected = layer.split(project(state, layer.join(own)))
                result |= {key: projected[key] for key in own}
        return result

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


def blank(settings: Settings, names: Iterable[str], tasks: int = 1) -> Memory:
    """For parameters on which no old behaviour depends yet."""
    return Memory(Header(settings=settings, tasks=tasks, layers={}, free=[*names]), {})


def with_classes(memory: Memory, classes: Sequence[str], statistics: Statistics | None) -> Memory:
    return Memory(memory._header, memory._states, statistics, classes)


def retuned(memory: Memory, **settings: float) -> Memory:
    """The same tensors under another value of a setting that did not shape them."""
    changed = memory._header.settings.model_copy(update=settings)
    header = memory._header.model_copy(update={"settings": changed})
    return Memory(header, memory._states, memory._statistics, memory.classes)


def to_section(memory: Memory) -> tensorfile.Section:
    tensors = {name: to_numpy(tensor) for name, tensor in _tensors(memory).items()}
    return tensorfile.Section(_VERSION, memory._header.model_dump(mode="json"), tensors)


def _tensors(memory: Memory) -> dict[str, Array]:
    return {
        f"{layer}/{key}": tensor
        for layer, state in memory._states.items()
        for key, tensor in state.tensors().items()
    }


def sections_of(memory: Memory) -> dict[str, tensorfile.Section]:
    sections = {SECTION: to_section(memory)}
    if memory._statistics:
        sections[class_statistics.SECTION] = memory._statistics.to_section()
    if memory.classes:
        sections[_CLASSES] = tensorfile.Section(_VERSION, {"names": memory.classes}, {})
    return sections


def header_bytes(memory: Memory) -> int:
    """The most that its file takes beside the tensors, whatever their sizes and the settings."""
    header, names = memory._header.model_dump(mode="json"), _tensors(memory)
    text = json.dumps([json.dumps(header | {"settings": {}}), *names])
    return len(text) + _SETTINGS_BYTES + _ENTRY_BYTES * len(names)


def load(path: StrPath) -> Memory:
    """Read a memory file, or the memory inside a model file."""
    sections = tensorfile.read_all(Path(path), VERSIONS)
    if SECTION not in sections:
        raise InputError(f"{path}: holds no orthokeep {SECTION}")
    return from_sections(sections, path)


def from_sections(
    sections: Mapping[str, tensorfile.Section], path: object, *, in_numpy: bool = False
) -> Memory:
    memory, named = from_section(sections[SECTION], path, in_numpy=in_numpy), sections.get(_CLASSES)
    extra = sections.get(class_statistics.SECTION)
    statistics = Statistics.from_section(extra, path) if extra else None
    with validating(path):
        classes = TypeAdapter(list[str]).validate_python(named.header.get("names") if named else [])
    return Memory(memory._header, memory._states, statistics, classes)


def from_section(section: tensorfile.Section, source: object, *, in_numpy: bool = False) -> Memory:
    """Only the method `input` runs `in_numpy`."""
    with validating(source):
        header = Header.model_validate(section.header)
    method = InputCovariance if in_numpy else method_named(header.settings.method)
    tensors = section.tensors if in_numpy else all_to_torch(section.tensors)
    states = {}
    for name, layer in header.layers.items():
        try:
            state = method(**{key: tensors[f"{name}/{key}"] for key in method.stored()})
            state.project(zeros(state.like, *layer.shape), header.settings)
        except (LookupError, RuntimeError, ArithmeticError, ValueError) as error:
            raise InputError(f"{source}: damaged: the memory of {name} does not fit it") from error
        states[name] = state
    return Memory(header, states)

"""A model of any family, with its memory."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import overload

import numpy as np
from pydantic import BaseModel, NonNegativeFloat

from orthokeep.arrays import Floats
from orthokeep.core.memory import memory as memories
from orthokeep.core.memory.memory import Memory
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError, listing, validating
from orthokeep.io import tensorfile
from orthokeep.io.files import StrPath
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.data.images import Frame
from orthokeep.vision.defaults import LARGEST_IMAGE_SIZE
from orthokeep.vision.models.inference.detection import detect
from orthokeep.vision.models.outputs import named, reported
from orthokeep.vision.models.protocols import (
    Editable,
    Predictor,
    Resizable,
    Solvable,
    Steppable,
    names_every_object,
)
from orthokeep.vision.models.saving import naming, storage, watch_record
from orthokeep.vision.models.saving.history import VERSIONS as HISTORY_VERSIONS
from orthokeep.vision.models.saving.history import History
from orthokeep.vision.models.saving.records import Change
from orthokeep.vision.models.saving.side_file import StaleStateError
from orthokeep.vision.models.saving.watch_record import WatchRecord
from orthokeep.vision.models.settings import Schedule

Frames = list[Frame] | tuple[Frame, ...]
Threshold = float | Mapping[str, float] | None

_VERSIONS = memories.VERSIONS | naming.VERSIONS | watch_record.VERSIONS | HISTORY_VERSIONS


@dataclass(frozen=True, repr=False)
class Model:
    """What `load_model` gives. Calling it, `classes` and `save` are public."""

    adapter: Predictor
    memory: Memory | None = None
    rates: tuple[float, float] | None = None  # of online steps, if its file prescribes them
    watched: WatchRecord | None = None
    history: History = field(default_factory=History)

    @property
    def classes(self) -> list[str]:
        return reported(self.adapter.classes)

    @overload
    def __call__(self, frames: Frame, *, threshold: Threshold = None) -> Detections: ...

    @overload
    def __call__(self, frames: Frames, *, threshold: Threshold = None) -> list[Detections]: ...

    def __call__(
        self, frames: Frame | Frames, *, threshold: Threshold = None
    ) -> Detections | list[Detections]:
        """Detect objects in an RGB array of bytes, a PIL image or a file. A list gives a list.

        Args:
            threshold: The score from which a detection counts, or such scores for some classes by
                name. By default, and for the other classes, it is the model's own.
        """
        if isinstance(frames, list | tuple):
            return [self(frame, threshold=threshold) for frame in frames]
        thresholds, found = self.thresholds(threshold), detect(self.adapter, frames)
        return named(found.above(thresholds[found.classes]), self.adapter.classes)

    def thresholds(self, given: Threshold) -> Floats:
        """One for each output."""
        own, by_class = self.adapter.thresholds(), given if isinstance(given, Mapping) else {}
        if unknown := by_class.keys() - own.keys():
            raise InputError(f"the model has no class {min(unknown)!r}, only {listing(own)}")
        own = own if given is None or isinstance(given, Mapping) else dict.fromkeys(own, given)
        values = [by_class.get(name, own.get(name, 1)) for name in self.adapter.classes]
        if wrong := [value for value in values if not 0 <= value <= 1]:
            raise InputError(f"a threshold is a score from 0 to 1, not {wrong[0]}")
        return np.array(values, np.float32)

    def at_size(self, image_size: int | None) -> "Model":
        """To run with this longer side of its input. None is its own."""
        resizable = isinstance(self.adapter, Resizable)
        if image_size is None or (
            not resizable and image_size == self.adapter.network_summary()[1]
        ):
            return self
        if not 1 <= image_size <= LARGEST_IMAGE_SIZE:
            raise InputError(f"the image size is from 1 to {LARGEST_IMAGE_SIZE}, not {image_size}")
        adapter = Resizable.of(self.adapter).copy()
        adapter.set_image_size(image_size)
        return replace(self, adapter=adapter)

    def __repr__(self) -> str:
        return f"<Model: {self.adapter.network_summary()[0]}, for {listing(self.classes)}>"

    @property
    def editable(self) -> Editable:
        return Editable.of(self.adapter)

    @property
    def schedule(self) -> Schedule:
        """Of a lesson by steps."""
        own = self.adapter.schedule if isinstance(self.adapter, Steppable) else Schedule()
        return replace(own, views=1, epochs=None, rates=self.rates) if self.rates else own

    @property
    def required_memory(self) -> Memory:
        assert self.memory
        return self.memory

    @property
    def statistics(self) -> Statistics | None:
        """From which its class head is solved."""
        return memories.statistics_in(self.memory) if self.memory else None

    @property
    def statistics_of_every_class(self) -> Statistics | None:
        """Those, if they stand for the old data, so that other objects can be judged by them."""
        return self.statistics if names_every_object(self.adapter) else None

    def present_state(self) -> dict[str, tensorfile.Section]:
        """All that orthokeep stores beside the weights, but for the history."""
        sections = naming.sections_of(self.adapter)
        if self.memory:
            memory = memories.with_classes(self.memory, self.adapter.classes, self.statistics)
            sections |= memories.sections_of(memory)
        return sections | ({watch_record.SECTION: self.watched.section()} if self.watched else {})

    def state(self) -> dict[str, tensorfile.Section]:
        present = self.present_state()
        return present | self.history.sections(present)

    def save(self, path: StrPath) -> None:
        """Write it with its memory, in its library's own format where there is one."""
        stamp = naming.stamp_of(self.adapter) if self.history.entries else None
        storage.write(Path(path), self.editable, self.state(), self._header(), stamp)

    def _header(self) -> dict[str, object]:
        return {
            "rates": self.rates and dict(zip(_StoredRates.model_fields, self.rates, strict=True))
        }

    def after(self, parent: "Model", change: Change) -> "Model":
        """With the history of `parent`, and one more entry, which `undone` takes back."""
        state, header = parent.present_state(), parent._header()
        history = parent.history.with_entry(change, parent.editable, state, header, self.editable)
        return replace(self, history=history)

    def undone(self) -> "Model":
        history, earlier = self.history.without_the_last()
        adapter = self.editable.copy()
        adapter.assign(earlier.weights)
        adapter.name_outputs(earlier.outputs)
        adapter.class_thresholds = {}
        naming.apply(adapter, earlier.state, "its history")
        model = Model(adapter, rates=_rates_in(earlier.header, "its history"), history=history)
        model = model._with_sections(earlier.state, "its history")
        if not (later := self.watched):
            return model
        record = model.watched or WatchRecord(later.origin)
        return replace(model, watched=record.passing_over(later))

    @classmethod
    def load(
        cls,
        path: StrPath,
        device: object = None,
        like: Predictor | None = None,
        *,
        with_memory: bool = True,
    ) -> "Model":
        adapter, header = storage.read_adapter(Path(path), like)
        adapter.move_to(str(device) if device else None)
        naming.apply_stamp(adapter, path)
        model = cls(adapter, rates=_rates_in(header, path))
        if with_memory:
            return model.with_state_of(Path(path))
        with suppress(StaleStateError):  # whoever needs the state says so
            if state := storage.state_of(Path(path), adapter):
                naming.apply(adapter, state.read(naming.VERSIONS), state.path)
        return model

    def with_state_of(self, path: Path) -> "Model":
        """With the memory and the records that are stored in or beside its file."""
        if not (state := storage.state_of(path, self.adapter)):
            return self
        sections = state.read(_VERSIONS)
        naming.apply(self.adapter, sections, state.path)
        rates = _rates_in(state.header, state.path) if state.header else self.rates
        model = replace(self, rates=rates)._with_sections(sections, state.path)
        return replace(model, history=History.from_sections(sections, state.path))

    def _with_sections(self, sections: Mapping[str, tensorfile.Section], source: object) -> "Model":
        memory, watched = None, sections.get(watch_record.SECTION)
        if memories.SECTION in sections:
            in_numpy = not isinstance(self.adapter, Steppable)
            memory = self.editable.migrated(
                memories.from_sections(sections, source, in_numpy=in_numpy)
            )
        record = WatchRecord.from_section(watched, source) if watched else None
        model = replace(self, memory=memory, watched=record)
        if not model.statistics_fit():
            raise InputError(f"{source}: damaged: its class statistics do not fit its classifier")
        return model

    def statistics_fit(self) -> bool:
        statistics = self.statistics
        if not statistics or not isinstance(self.adapter, Solvable):
            return not statistics
        classes, size = self.adapter.head().weight.shape
        return len(statistics.counts) == classes and statistics.size <= size


class _StoredRates(BaseModel):
    locating: NonNegativeFloat
    naming: NonNegativeFloat


def _rates_in(header: Mapping[str, object], source: object) -> tuple[float, float] | None:
    if not header.get("rates"):
        return None
    with validating(source):
        stored = _StoredRates.model_validate(header["rates"])
    return stored.locating, stored.naming

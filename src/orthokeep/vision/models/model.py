"""A model of any family, with its memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import overload

import torch
from pydantic import BaseModel, NonNegativeFloat

from orthokeep.core.memory import memory as memories
from orthokeep.core.memory.memory import Memory
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError, listing, validating
from orthokeep.io import tensorfile
from orthokeep.io.files import StrPath
from orthokeep.vision.data.images import Frame
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.inference.detection import detect
from orthokeep.vision.models import storage, watch_record
from orthokeep.vision.models.watch_record import WatchRecord
from orthokeep.vision.runtime.found import Found

Frames = list[Frame] | tuple[Frame, ...]
Threshold = float | Mapping[str, float] | None


class Rates(BaseModel, frozen=True):
    """Fixed learning rates for the two terms of the loss, which `compare` may store in a model."""

    locating: NonNegativeFloat
    naming: NonNegativeFloat


@dataclass(frozen=True, repr=False)
class Model:
    """What `load_model` gives. Calling it, `classes` and `save` are public."""

    adapter: Adapter
    memory: Memory | None = None
    rates: Rates | None = None
    watched: WatchRecord | None = None

    @property
    def classes(self) -> list[str]:
        return list(self.adapter.classes)

    @overload
    def __call__(self, frames: Frame, *, threshold: Threshold = None) -> Found: ...

    @overload
    def __call__(self, frames: Frames, *, threshold: Threshold = None) -> list[Found]: ...

    def __call__(
        self, frames: Frame | Frames, *, threshold: Threshold = None
    ) -> Found | list[Found]:
        """Detect objects in an RGB array of bytes, a PIL image or a file. A list gives a list.

        Args:
            threshold: The score from which a detection counts, or such scores for some classes by
                name. By default, and for the other classes, it is the model's own.
        """
        if isinstance(frames, list | tuple):
            return [self(frame, threshold=threshold) for frame in frames]
        thresholds, found = self.thresholds(threshold), detect(self.adapter, frames)
        return found.above(thresholds[found.classes]).named(self.adapter.classes)

    def thresholds(self, given: Threshold) -> torch.Tensor:
        """One for each class."""
        classes, own = self.adapter.classes, self.adapter.threshold
        by_class = given if isinstance(given, Mapping) else {}
        if unknown := by_class.keys() - set(classes):
            raise InputError(f"the model has no class {min(unknown)!r}, only {listing(classes)}")
        usual = own if given is None or isinstance(given, Mapping) else given
        values = [by_class.get(name, usual) for name in classes]
        if wrong := [value for value in values if not 0 <= value <= 1]:
            raise InputError(f"a threshold is a score from 0 to 1, not {wrong[0]}")
        return torch.tensor(values, dtype=torch.float32)

    def __repr__(self) -> str:
        return f"<Model: {self.adapter.network_summary()[0]}, for {listing(self.classes)}>"

    @property
    def required_memory(self) -> Memory:
        assert self.memory
        return self.memory

    @property
    def statistics(self) -> Statistics | None:
        """From which its class head is solved."""
        return memories.statistics_in(self.memory) if self.memory else None

    def state(self) -> dict[str, tensorfile.Section]:
        """All that orthokeep stores beside the weights."""
        sections = memories.sections_of(self.memory) if self.memory else {}
        return sections | ({watch_record.SECTION: self.watched.section()} if self.watched else {})

    def save(self, path: StrPath) -> None:
        """Write it with its memory, in its library's own format where there is one."""
        header = {"rates": self.rates and self.rates.model_dump()}
        storage.write(Path(path), self.adapter, self.state(), header)

    @classmethod
    def load(
        cls,
        path: StrPath,
        device: torch.device,
        like: Adapter | None = None,
        *,
        with_memory: bool = True,
    ) -> "Model":
        adapter, header = storage.read_adapter(Path(path), like)
        adapter.model.to(device)
        model = cls(adapter, rates=_rates_in(header, path))
        return model.with_state_of(Path(path)) if with_memory else model

    def with_state_of(self, path: Path) -> "Model":
        """With the memory and the record that are stored in or beside its file."""
        if not (state := storage.state_of(path, self.adapter)):
            return self
        remembers = memories.SECTION in tensorfile.section_names(state)
        model = replace(
            self,
            memory=memories.load(state) if remembers else None,
            rates=self.rates if state == path else _rates_in(storage.state_header(state), state),
            watched=WatchRecord.read(state),
        )
        if not model.statistics_fit():
            raise InputError(f"{state}: damaged: its class statistics do not fit its classifier")
        return model

    def statistics_fit(self) -> bool:
        statistics, solvable = self.statistics, self.adapter.solvable()
        if not statistics or not solvable:
            return not statistics
        classes, size = solvable.class_head.weight.shape
        return len(statistics.counts) == classes and statistics.size <= size


def _rates_in(header: Mapping[str, object], source: object) -> Rates | None:
    with validating(source):
        return Rates.model_validate(header["rates"]) if header.get("rates") else None

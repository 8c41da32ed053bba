"""The interface that every method implements, for one layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor
from typing_extensions import Self

from orthokeep.layer import Factors, Shape
from orthokeep.memory.settings import Settings


class Builder(Protocol):
    """Gathers one task."""

    def add(self, factors: Factors) -> None: ...

    def finish(self, previous: "LayerMemory | None") -> "LayerMemory":
        """The memory of this task and, if given, of the earlier ones."""


@dataclass(frozen=True)
class LayerMemory(ABC):
    """One layer's AAᵀ. The fields are tensors, and they are all that is stored."""

    # Whether the method needs each sample's own gradient, rather than sums over positions.
    by_sample: ClassVar[bool] = True
    # Whether its RAM grows with the samples.
    keeps_samples: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def builder(cls, shape: Shape, settings: Settings) -> Builder: ...

    @abstractmethod
    def project(self, gradient: Tensor, settings: Settings) -> Tensor:
        """P times a (groups, rows, columns) matrix."""

    @abstractmethod
    def grown(self, old: Shape, new: Shape) -> Self:
        """This memory for a layer that has gained rows."""

    def truncated(self, floor: float, shape: Shape) -> tuple[Self, float]:
        """Keep the directions that hold more than `floor` of the trace for each of their bytes.

        Also returns the share of the trace in what is kept. Exact methods keep everything.
        """
        return self, 1.0

    @classmethod
    def stored(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.stored()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    @property
    def like(self) -> Tensor:
        """A tensor with the device and precision that `project` works in."""
        return getattr(self, self.stored()[0])

    def to(self, device: torch.device, *, copy: bool = False) -> Self:
        moved = {name: tensor.to(device, copy=copy) for name, tensor in self.tensors().items()}
        return replace(self, **moved)


def task_scale(trace: Tensor, size: int, settings: Settings) -> float:
    """What to multiply one task's AAᵀ by: under `damping`, its mean eigenvalue becomes 1."""
    return 1.0 if settings.alpha or trace == 0 else size / float(trace)


def worth_keeping(values: Tensor, trace: Tensor, bytes_each: int, floor: float) -> int:
    """How many of the descending `values` hold more than `floor` of the trace for each byte."""
    return int((values.double() > floor * bytes_each * float(trace)).sum()) if trace else 0


def share(part: Tensor, whole: Tensor) -> float:
    return float(part / whole) if whole else 1.0

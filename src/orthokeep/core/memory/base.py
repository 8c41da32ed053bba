"""The interface that every method implements, for one layer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from array_api_compat import to_device
from typing_extensions import Self

from orthokeep.arrays import Array, cast, copied, double, library_of
from orthokeep.core.layer import Shape
from orthokeep.core.memory.settings import Settings

if TYPE_CHECKING:
    from orthokeep.core.factors import Factors
    from orthokeep.core.memory.projectors import Projector


class Builder(Protocol):
    """Gathers one task."""

    def add(self, factors: Factors) -> None: ...

    def finish(self) -> LayerMemory:
        """The raw sum over the samples."""


class Load(NamedTuple):
    """What a layer is about to be given."""

    shape: Shape
    samples: int
    positions: int  # for each sample; 0 if its factors have no deltas


class Ram(NamedTuple):
    """Counts of numbers, in the layer's precision."""

    held: int  # from the first batch to the end
    working: int  # on top of that, while this layer is being finished


@dataclass(frozen=True)
class LayerMemory(ABC):
    """One layer's AAᵀ. The fields are tensors, and they are all that is stored."""

    # Whether the method needs each sample's own gradient, rather than sums over positions.
    by_sample: ClassVar[bool] = True
    # Whether its RAM grows with the samples.
    keeps_samples: ClassVar[bool] = False

    @classmethod
    def builder(cls, shape: Shape, settings: Settings) -> Builder:
        """Each method has one, for torch's gradients."""
        raise NotImplementedError

    @classmethod
    def ram(cls, load: Load, settings: Settings) -> Ram:
        """What its builder takes."""
        raise NotImplementedError

    @classmethod
    def may_thin(cls, shapes: list[Shape], settings: Settings) -> bool:
        """Whether a sample of the positions will do, for a model with these layers."""
        return False

    @abstractmethod
    def normalised(self, shape: Shape) -> Self:
        """Scaled to a mean eigenvalue of 1."""

    @abstractmethod
    def plus(self, other: Self, shape: Shape) -> Self:
        """The memory of both sets of samples."""

    def completed(self, settings: Settings) -> Self:
        """Ready to project and to store, once nothing more is to be added."""
        return self

    @abstractmethod
    def project(self, gradient: Array, settings: Settings) -> Array:
        """P times a (groups, rows, columns) matrix, as a new tensor, which may have fewer bits."""

    def projector(self, shape: Shape, settings: Settings) -> Projector:
        """`project`, made ready for many calls. Without a budget, it may take more RAM."""
        return partial(self.project, settings=settings)

    @property
    @abstractmethod
    def empty(self) -> bool:
        """Whether every gradient was zero, so that it protects nothing."""

    @abstractmethod
    def grown(self, old: Shape, new: Shape) -> Self:
        """This memory for a layer whose parameters have grown in their first dimension."""

    def halved(self) -> Self:
        """With its large tensors in 16 bits, where that does no harm."""
        return self

    def truncated(self, floor: float, shape: Shape) -> tuple[Self, float]:
        """Keep the directions that hold more than `floor` of the trace for each of their bytes.

        Also returns the share of the trace in what is kept. Exact methods keep everything.
        """
        return self, 1.0

    @classmethod
    def stored(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    def tensors(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self.stored()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    @property
    def like(self) -> Array:
        """A tensor with the device and precision that `project` works in."""
        return getattr(self, self.stored()[0])

    def to(self, device: Any) -> Self:
        tensors = self.tensors().items()
        return replace(self, **{name: to_device(tensor, device) for name, tensor in tensors})

    def copied(self) -> Self:
        return replace(self, **{name: copied(tensor) for name, tensor in self.tensors().items()})


def unit_scale(trace: Array, size: int) -> float:
    """What brings the mean of `size` eigenvalues to 1."""
    return size / float(trace) if trace else 1.0


def half(tensor: Array, dtype: str = "float16") -> Array:
    """A model in float64 wants its digits, and keeps them."""
    return cast(tensor, dtype) if tensor.dtype == library_of(tensor).float32 else tensor


def worth_keeping(values: Array, trace: Array, bytes_each: int, floor: float) -> int:
    """How many of the descending `values` hold more than `floor` of the trace for each byte."""
    return int((double(values) > floor * bytes_each * float(trace)).sum()) if trace else 0


def share(part: Array, whole: Array) -> float:
    return float(part / whole) if whole else 1.0

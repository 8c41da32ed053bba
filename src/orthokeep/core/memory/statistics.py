"""What a linear classifier on fixed features needs to remember of its classes.

That is each class's mean μ, and the covariance C about the means, which all classes share. Both
come from sums, so new objects can be added without the old ones. That is not exact, since C is
stored in 16 bits and cut to the budget. The classifier is then solved instead of trained (linear
discriminant analysis):

    row of class k = Pμₖ / α,    P = α(C + αI)⁻¹

P is the projection of Eq. 1. It takes out of a class's mean the directions in which the old
objects vary anyway, and the step along what is left has an exact size.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.core.memory.eigen import eigh
from orthokeep.errors import InputError
from orthokeep.io import tensorfile

SECTION = "statistics"
VERSION = 1

TEMPERATURE = 4.0  # features are not Gaussian, so the exact posterior is too sure
_LIKENESS = 0.2  # the correlation between two views of one object
_LEAST_RANK = 128
_NEVER = 1000.0  # how far below the others a class with no object scores


@dataclass(frozen=True)
class Statistics:
    """C is held as its leading eigenpairs, and the mean of its other eigenvalues."""

    counts: Tensor  # (classes,): objects
    noise: Tensor  # (classes,): the covariance of a class's sum is this times C
    means: Tensor  # (classes, features), in 32 bits or 16
    values: Tensor  # (rank,), descending
    basis: Tensor  # (rank, features), in 16 bits
    rest: Tensor  # ()
    keeps_rows: bool = False  # the classifier's rows were not solved from these, and should stay

    @property
    def size(self) -> int:
        """It describes the first so many of the classifier's inputs. The others are not used."""
        return self.means.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def covariance(self) -> Tensor:
        basis, above = self.basis.double(), (self.values - self.rest).double()
        return (basis.T * above) @ basis + self.rest * torch.eye(self.size, dtype=basis.dtype)

    @property
    def least_bytes(self) -> int:
        """In which it still serves."""
        return self._halved()._cut(min(_LEAST_RANK, len(self.values))).nbytes

    def within(self, budget: float) -> "Statistics | None":
        """With as many directions as fit in `budget` bytes, or None if that is too few to serve.

        The means go to 16 bits where they would otherwise take half of it.
        """
        if self.nbytes <= budget:
            return self
        if self.least_bytes > budget:
            return None
        roomy = self._cut(min(_LEAST_RANK, len(self.values))).nbytes <= budget
        whole = self if roomy and 2 * self.means.nbytes < budget else self._halved()
        bytes_each = self.size * self.basis.element_size() + self.values.element_size()
        return whole._cut(len(self.values) + min(int((budget - whole.nbytes) // bytes_each), 0))

    def _halved(self) -> "Statistics":
        means = self.means.half()
        return replace(self, means=means) if means.isfinite().all() else self

    def _cut(self, rank: int) -> "Statistics":
        if rank == (kept := len(self.values)):
            return self
        rest = (self.values[rank:].sum() + (self.size - kept) * self.rest) / (self.size - rank)
        values, basis = self.values[:rank].clone(), self.basis[:rank].clone()
        return replace(self, values=values, basis=basis, rest=rest)

    def without_class(self, index: int) -> "Statistics":
        """As if it had no object. What they have shown of the shared covariance stays."""
        parts = {name: getattr(self, name).clone() for name in ("counts", "noise", "means")}
        for part in parts.values():
            part[index] = 0
        return replace(self, **parts)

    def whitened(self, offsets: Tensor, damping: float) -> Tensor:
        """Scaled so that C + αI becomes the identity. `damping` is α over the mean eigenvalue."""
        trace = self.values.sum() + (self.size - len(self.values)) * self.rest
        alpha, basis = damping * trace / self.size + 1e-12, self.basis.float()
        along, elsewhere = (self.values + alpha).rsqrt(), (self.rest + alpha).rsqrt()
        return (offsets @ basis.T * (along - elsewhere)) @ basis + offsets * elsewhere

    def imagine(self, count: int) -> Tensor:
        """(count, features): made-up offsets of objects from their class's mean."""
        noise = torch.randn(count, self.size, generator=torch.Generator().manual_seed(0))
        basis = self.basis.float()
        along = (noise @ basis.T) * (self.values.sqrt() - self.rest.sqrt())
        return along @ basis + noise * self.rest.sqrt()

    def to_section(self) -> tensorfile.Section:
        return tensorfile.Section(VERSION, {"keeps_rows": self.keeps_rows}, self._tensors())

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @classmethod
    def from_section(cls, section: tensorfile.Section, source: object) -> "Statistics":
        try:
            read = cls(**section.tensors, keeps_rows=bool(section.header.get("keeps_rows")))
            (classes, size), rank = read.means.shape, len(read.values)
        except (ValueError, TypeError) as error:
            raise InputError(f"{source}: damaged: its class statistics are incomplete") from error
        shapes = [read.counts.shape, read.noise.shape, read.basis.shape, read.rest.shape]
        if shapes != [(classes,), (classes,), (rank, size), ()]:
            raise InputError(f"{source}: damaged: its class statistics do not fit together")
        return read


class Tally:
    """Running sums over objects, in float64 on the CPU."""

    def __init__(self, classes: int, size: int) -> None:
        self.counts, self.noise = torch.zeros(2, classes, dtype=torch.float64)
        self.sums = torch.zeros(classes, size, dtype=torch.float64)
        self.squares = torch.zeros(size, size, dtype=torch.float64)

    @classmethod
    def resumed(
        cls, earlier: Statistics, classes: int, places: Sequence[int] | None = None
    ) -> "Tally":
        """The earlier classes are the first ones, or those at `places`. Any others start empty."""
        tally, known = cls(classes, earlier.size), [*(places or range(len(earlier.counts)))]
        counts, means = earlier.counts.double(), earlier.means.double()
        tally.counts[known], tally.noise[known] = counts, earlier.noise.double()
        tally.sums[known] = counts[:, None] * means
        tally.squares += counts.sum() * earlier.covariance() + (means.T * counts) @ means
        return tally

    def add(self, features: Tensor, classes: Tensor, views: int = 1) -> None:
        """Each row is one of `views` views of an object."""
        features, classes = features.detach()[:, : self.sums.shape[1]].cpu().double(), classes.cpu()
        counts = classes.bincount(minlength=len(self.counts)).double() / views
        self.counts += counts
        self.noise += counts * (_LIKENESS + (1 - _LIKENESS) / views)
        self.sums.index_add_(0, classes, features, alpha=1 / views)
        self.squares.addmm_(features.T, features, alpha=1 / views)

    def plus(self, other: "Tally", times: int = 1) -> "Tally":
        """With the other's objects too. If `times` is −1, as if they had never come."""
        both = copy(self)
        for name, sums in vars(other).items():
            setattr(both, name, getattr(self, name).add(sums, alpha=times))
        return both

    def statistics(self, *, keeps_rows: bool = False) -> Statistics:
        means, covariance = self._moments()
        values, vectors = eigh(covariance)
        return Statistics(
            counts=self.counts.float(),
            noise=self.noise.float(),
            means=means.float(),
            values=values.flip(0).clamp(min=0).float(),
            basis=vectors.T.flip(0).half().contiguous(),
            rest=torch.tensor(0.0),
            keeps_rows=keeps_rows,
        )

    @torch.no_grad()
    def solve_into(self, layer: nn.Linear, damping: float = 0.1) -> None:
        """Set the layer's rows. Every class counts alike, however many objects it has.

        `damping` is α, as a fraction of the mean eigenvalue.
        """
        means, covariance = self._moments()
        seen = self.counts > 0
        centre = means[seen].mean(0)
        offsets = (means - centre) * seen[:, None]
        # The means' own spread keeps α above zero where each class has one object.
        alpha = damping * covariance.diag().mean() + 1e-4 * offsets.square().mean() + 1e-12
        inverse = torch.linalg.inv(covariance + alpha * torch.eye(len(covariance)))
        rows = offsets @ inverse
        biases = -(rows * (centre + offsets / 2)).sum(1)
        biases += self._small_sample_bias(inverse, covariance)
        biases[~seen] = biases[seen].min() - _NEVER
        layer.weight.copy_(F.pad(rows, (0, layer.in_features - len(centre))) / TEMPERATURE)
        layer.bias.copy_(biases / TEMPERATURE)

    def _small_sample_bias(self, inverse: Tensor, covariance: Tensor) -> Tensor:
        """Half the squared distance by which each mean is expected to be off.

        That noise puts a mean of few objects further from every object, so that a class with a few
        dozen would rarely win.
        """
        return (inverse * covariance).sum() / 2 * self.noise / self.counts.square()

    def _moments(self) -> tuple[Tensor, Tensor]:
        means = self.sums / self.counts.clamp(min=1e-9)[:, None]
        return means, (self.squares - self.sums.T @ means) / self.counts.sum()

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
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Floats, Indices, Named, with_zeros
from orthokeep.core.memory.eigen import eigh
from orthokeep.errors import InputError
from orthokeep.io import tensorfile

SECTION = "statistics"
VERSION = 1

TEMPERATURE = 4.0  # features are not Gaussian, so the exact posterior is too sure
_LIKENESS = 0.2  # the correlation between two views of one object
_LEAST_RANK = 128
_BLOCK = 128  # rows of a matrix that are worked on at a time, so that it needs no copy
_NEVER = 1000.0  # how far below the others a class with no object scores


class Head(NamedTuple):
    """A linear classifier."""

    weight: Floats  # (classes, features)
    bias: Floats

    def __call__(self, features: Floats) -> Floats:
        """Logits. Features that are missing at the end count as zero."""
        return features @ self.weight[:, : features.shape[1]].T + self.bias

    def grown(self, more: int, bias_offset: float = 0) -> "Head":
        """With classes like the average one, whose logits are so much lower."""
        new = self.weight.mean(0, keepdims=True), self.bias.mean(keepdims=True) - bias_offset
        pairs = zip(self, new, strict=True)
        return Head(*(np.concatenate([old, row.repeat(more, 0)]) for old, row in pairs))

    def widened(self, features: int) -> "Head":
        """With no use for the added inputs."""
        return Head(with_zeros(self.weight, features - self.weight.shape[1]), self.bias)


@dataclass(frozen=True)
class Statistics:
    """C is held as its leading eigenpairs, and the mean of its other eigenvalues."""

    counts: Floats  # (classes,): objects
    noise: Floats  # (classes,): the covariance of a class's sum is this times C
    means: Floats  # (classes, features), in 32 bits or 16
    values: Floats  # (rank,), descending
    basis: Floats  # (rank, features), in 16 bits
    rest: Floats  # ()
    keeps_rows: bool = False  # the classifier's rows were not solved from these, and should stay

    @property
    def size(self) -> int:
        """It describes the first so many of the classifier's inputs. The others are not used."""
        return self.means.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def covariance(self) -> Floats:
        scaled = self.basis * np.sqrt((self.values - self.rest).clip(0), dtype=np.float64)[:, None]
        covariance = scaled.T @ scaled
        covariance[np.diag_indices(self.size)] += self.rest
        return covariance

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
        bytes_each = self.size * self.basis.itemsize + self.values.itemsize
        return whole._cut(len(self.values) + min(int((budget - whole.nbytes) // bytes_each), 0))

    def _halved(self) -> "Statistics":
        means = _in_16_bits(self.means)
        return replace(self, means=means) if np.isfinite(means).all() else self

    def _cut(self, rank: int) -> "Statistics":
        if rank == (kept := len(self.values)):
            return self
        rest = (self.values[rank:].sum() + (self.size - kept) * self.rest) / (self.size - rank)
        values, basis = self.values[:rank].copy(), self.basis[:rank].copy()
        return replace(self, values=values, basis=basis, rest=np.array(rest, np.float32))

    def without_class(self, index: int) -> "Statistics":
        """As if it had no object. What they have shown of the shared covariance stays."""
        parts = {name: getattr(self, name).copy() for name in ("counts", "noise", "means")}
        for part in parts.values():
            part[index] = 0
        return replace(self, **parts)

    def whitened(self, offsets: Floats, damping: float) -> Floats:
        """Scaled so that C + αI becomes the identity. `damping` is α over the mean eigenvalue."""
        trace = self.values.sum() + (self.size - len(self.values)) * self.rest
        alpha, basis = damping * trace / self.size + 1e-12, self.basis.astype(np.float32)
        along, elsewhere = (self.values + alpha) ** -0.5, (self.rest + alpha) ** -0.5
        return (offsets @ basis.T * (along - elsewhere)) @ basis + offsets * elsewhere

    def sample_offsets(self, count: int) -> Floats:
        """(count, features): made-up offsets of objects from their class's mean."""
        noise = np.random.default_rng(0).standard_normal((count, self.size), np.float32)
        basis = self.basis.astype(np.float32)
        along = (noise @ basis.T) * (np.sqrt(self.values) - np.sqrt(self.rest))
        return along @ basis + noise * np.sqrt(self.rest)

    def to_section(self) -> tensorfile.Section:
        return tensorfile.Section(VERSION, {"keeps_rows": self.keeps_rows}, self._tensors())

    def _tensors(self) -> Named:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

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


class RunningStatistics:
    """Running sums over objects, in float64. A small part may hold its `squares` in 32 bits."""

    def __init__(self, classes: int, size: int, squares: type = np.float64) -> None:
        self.counts, self.noise = np.zeros(classes), np.zeros(classes)
        self.sums = np.zeros((classes, size))
        self.squares: Floats = np.zeros((size, size), squares)

    @classmethod
    def resumed(
        cls, earlier: Statistics, classes: int, places: Sequence[int] | None = None
    ) -> "RunningStatistics":
        """The earlier classes are the first ones, or those at `places`. Any others start empty."""
        running, known = cls(classes, earlier.size), [*(places or range(len(earlier.counts)))]
        counts, means = earlier.counts.astype(np.float64), earlier.means.astype(np.float64)
        running.counts[known], running.noise[known] = counts, earlier.noise
        running.sums[known] = counts[:, None] * means
        running.squares = earlier.covariance()
        running.squares *= counts.sum()
        running._add_products(means * counts[:, None], means)
        return running

    def add(self, features: Floats, classes: Indices, views: int = 1) -> None:
        """Each row is one of `views` views of an object."""
        features = features[:, : self.sums.shape[1]].astype(np.float64)
        np.add.at(self.counts, classes, 1 / views)
        np.add.at(self.noise, classes, (_LIKENESS + (1 - _LIKENESS) / views) / views)
        np.add.at(self.sums, classes, features / views)
        self._add_products(features / views, features)

    def add_class(self, mean: Floats, count: float, noise: float) -> None:
        """Its objects vary as the others do."""
        self.squares += (self.squares - self._between()) * count / self.counts.sum()
        self._add_products(count * mean[None], mean[None])
        self.counts, self.noise = np.append(self.counts, count), np.append(self.noise, noise)
        self.sums = np.vstack([self.sums, count * mean])

    def forget(self, index: int) -> None:
        """Take out a class. The shared covariance stays."""
        within = (self.squares - self._between()) * (1 - self.counts[index] / self.counts.sum())
        self.counts[index] = self.noise[index] = self.sums[index] = 0
        self.squares = within + self._between()

    def _between(self) -> Floats:
        return self.sums.T @ (self.sums / self.counts.clip(min=1e-9)[:, None])

    def _add_products(self, left: Floats, right: Floats) -> None:
        for start in range(0, len(self.squares), _BLOCK):
            self.squares[start : start + _BLOCK] += left[:, start : start + _BLOCK].T @ right

    def take(self, *others: "RunningStatistics", times: int = 1) -> "RunningStatistics":
        """Add the others' objects, and return itself. With `times` at −1, they are taken out."""
        for other in others:
            for name, sums in vars(other).items():
                getattr(self, name)[...] += sums if times == 1 else times * sums
        return self

    def statistics(self, *, keeps_rows: bool = False) -> Statistics:
        return copy(self).last_statistics(keeps_rows=keeps_rows)

    def last_statistics(self, *, keeps_rows: bool = False) -> Statistics:
        """It gives up its squares first, since finding eigenvectors takes five times their RAM."""
        means, covariance = self._moments()
        del self.squares
        values, vectors = eigh(covariance)
        return Statistics(
            counts=self.counts.astype(np.float32),
            noise=self.noise.astype(np.float32),
            means=means.astype(np.float32),
            values=values[::-1].clip(min=0).astype(np.float32),
            basis=vectors.T[::-1].astype(np.float16, order="C"),
            rest=np.zeros((), np.float32),
            keeps_rows=keeps_rows,
        )

    def solved(self, damping: float = 0.1, *, unbiased: bool = True) -> Head:
        """Every class counts alike, however many objects it has.

        `damping` is α, as a fraction of the mean eigenvalue. To be `unbiased`, it makes up for the
        noise in a mean of few objects, which goes too far for a mean of one or two.
        """
        (means, damped), seen = self._moments(), self.counts > 0
        centre = means[seen].mean(0)
        offsets = (means - centre) * seen[:, None]
        # The means' own spread keeps α above zero where each class has one object.
        alpha = damping * damped.diagonal().mean() + 1e-4 * np.square(offsets).mean() + 1e-12
        damped[np.diag_indices_from(damped)] += alpha
        inverse = _inverted(damped)
        rows = offsets @ inverse
        biases = -(rows * (centre + offsets / 2)).sum(1)
        biases += unbiased * self._small_sample_bias(len(inverse) - alpha * inverse.trace())
        biases[~seen] = biases[seen].min() - _NEVER
        return Head(*((part / TEMPERATURE).astype(np.float32) for part in (rows, biases)))

    def _small_sample_bias(self, directions: float) -> Floats:
        """Half the squared distance by which each mean is expected to be off.

        That noise puts a mean of few objects further from every object, so that a class with a few
        dozen would rarely win. `directions` is the trace of C(C + αI)⁻¹.
        """
        return directions / 2 * self.noise / np.square(self.counts).clip(min=1e-18)

    def _moments(self) -> tuple[Floats, Floats]:
        means = self.sums / self.counts.clip(min=1e-9)[:, None]
        covariance = self.sums.T @ -means
        covariance += self.squares
        covariance /= self.counts.sum()
        return means, covariance


def _inverted(matrix: Floats) -> Floats:
    """In place, for a positive definite one. numpy's `inv` would take three more copies."""
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(matrix), _BLOCK)]
    for pivot in blocks:
        inverse, columns = np.linalg.inv(matrix[pivot, pivot]), matrix[:, pivot].copy()
        rows = inverse @ matrix[pivot]
        for block in blocks:
            matrix[block] -= columns[block] @ rows
        matrix[pivot], matrix[:, pivot] = rows, -columns @ inverse
        matrix[pivot, pivot] = inverse
    return matrix


def _in_16_bits(values: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return values.astype(np.float16)

"""Gaussians over mass flow, in the two forms that nodes exchange.

Nothing here inverts a covariance or a precision, so both may be singular: mass is conserved
exactly, and most steps have no reading of most materials.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


def zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64)


def tensor(values: object) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64)


def identity(size: int) -> Tensor:
    return torch.eye(size, dtype=torch.float64)


def _symmetric(matrix: Tensor) -> Tensor:
    return (matrix + matrix.T) / 2


class Likelihood(NamedTuple):
    """exp(hᵀx − ½xᵀJx): what some evidence says of x, with no prior."""

    information: Tensor  # h
    precision: Tensor  # J

    @classmethod
    def flat(cls, size: int) -> "Likelihood":
        return cls(zeros(size), zeros(size, size))

    @classmethod
    def of(cls, rows: Tensor, values: Tensor, covariance: Tensor) -> "Likelihood":
        """Of readings of rows · x."""
        weighted = torch.linalg.solve(covariance, rows).T
        return cls(weighted @ values, _symmetric(weighted @ rows))

    @classmethod
    def side_by_side(cls, parts: Sequence["Likelihood"]) -> "Likelihood":
        informations, precisions = zip(*parts, strict=True)
        return cls(torch.cat(informations), torch.block_diag(*precisions))

    def times(self, *others: "Likelihood") -> "Likelihood":
        return Likelihood(*(reduce(torch.add, own) for own in zip(self, *others, strict=True)))

    def weighted(self, weight: float) -> "Likelihood":
        return Likelihood(weight * self.information, weight * self.precision)

    def against(self, other: "Gaussian") -> "Likelihood":
        """What it says of z, where x is z plus the `other`."""
        if not self.precision.any():
            return self
        both = torch.column_stack([self.information - self.precision @ other.mean, self.precision])
        both = torch.linalg.solve(identity(len(both)) + self.precision @ other.covariance, both)
        return Likelihood(both[:, 0], _symmetric(both[:, 1:]))

    def through(self, matrix: Tensor) -> "Likelihood":
        """What it says of z, where x is matrix · z."""
        return Likelihood(matrix.T @ self.information, matrix.T @ self.precision @ matrix)


class Gaussian(NamedTuple):
    mean: Tensor
    covariance: Tensor

    def plus(self, *others: "Gaussian") -> "Gaussian":
        """The sum of independent ones."""
        return Gaussian(*(reduce(torch.add, own) for own in zip(self, *others, strict=True)))

    def through(self, matrix: Tensor) -> "Gaussian":
        return Gaussian(matrix @ self.mean, matrix @ self.covariance @ matrix.T)

    def part(self, indices: Tensor) -> "Gaussian":
        return Gaussian(self.mean[indices], self.covariance[indices][:, indices])

    def given(self, evidence: Likelihood) -> "Gaussian":
        return self.informed(self, self.covariance, evidence) if evidence.precision.any() else self

    def mean_given(self, evidence: Likelihood) -> Tensor:
        """The mean of `given`, for a tenth of the work."""
        information, precision = evidence
        system = identity(len(precision)) + self.covariance @ precision
        return torch.linalg.solve(system, self.mean + self.covariance @ information)

    def informed(self, seen: "Gaussian", cross: Tensor, evidence: Likelihood) -> "Gaussian":
        """Given evidence about another quantity, whose covariance with this one is `cross`."""
        news = evidence.against(seen).through(cross.T)
        return Gaussian(self.mean + news.information, _symmetric(self.covariance - news.precision))


def intersection_weights(estimates: Sequence[Gaussian]) -> list[float]:
    """Weights ω for the covariance intersection of estimates whose errors may be correlated.

    Whatever that correlation, the covariances P/ω taken as independent bound the true ones. These
    weights give their sum the least trace.
    """
    sizes = [float(one.covariance.trace() + 1e-18) ** 0.5 for one in estimates]
    return [size / sum(sizes) for size in sizes]


def drifted(now: Gaussian, origin: Gaussian, memory: float) -> Gaussian:
    """A step of a slow random process that returns to `origin`, and keeps `memory` of itself."""
    covariance = torch.lerp(origin.covariance, now.covariance, memory**2)
    return Gaussian(torch.lerp(origin.mean, now.mean, memory), covariance)

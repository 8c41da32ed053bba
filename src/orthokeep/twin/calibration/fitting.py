"""The calibration of a whole log at once, with offsets that are free enough to be a machine."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.plant.description import Node
from orthokeep.progress import track
from orthokeep.twin.calibration.balance import WANDER, Balance
from orthokeep.twin.calibration.readings import Blocks, readings_of
from orthokeep.twin.calibration.solving import (
    Point,
    likelier,
    likelier_wander,
    solved,
    toward,
    with_prior,
)
from orthokeep.twin.calibration.unknowns import Unknowns
from orthokeep.twin.estimate.offsets import Basis
from orthokeep.twin.gaussians import Gaussian, Likelihood, tensor, zeros
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import Sample

_BUMPS, _FREEDOM = 6, 3.0
_CHUNK = 60  # blocks
_SWEEPS, _SETTLING, _DAMPING = 30, 6, 0.6
_FIRST_ERROR = 0.5  # of the log-odds
_FAULTY = 0.96  # a probability


class AnchoredBasis(Basis):
    """Only its constant counts at the plant file's set-points, for which the first guess holds."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, _BUMPS)
        self._anchor = super().__call__(
            {k: tensor([one.value]) for k, one in node.points().items()}
        )

    def __call__(self, set_points: Mapping[str, Tensor]) -> Tensor:
        values = _FREEDOM * (super().__call__(set_points) - self._anchor)
        values[:, 0] = 1
        return values


class Fit(NamedTuple):
    posterior: Gaussian
    prior: Gaussian  # with its covariance as a diagonal
    feeds: Tensor  # (feeds, materials): their mean flows while the plant ran
    blocks: int
    sorts: list[int]  # the places of the hand sorts that were used
    gains: dict[str, float]  # of the scales that seem to have been faulty at some time


def fitted(
    unknowns: Unknowns, materials: Sequence[Properties], blocks: Blocks, samples: Sequence[Sample]
) -> Fit | None:
    """Gauss-Newton, on an hour of blocks at a time. None if nothing has flowed."""
    numbers, balances = sorted(blocks), []
    for start in range(0, len(numbers), _CHUNK):
        own = {number: blocks[number] for number in numbers[start : start + _CHUNK]}
        if rows := readings_of(unknowns, materials, own, samples):
            balances.append(Balance(unknowns, materials, own, rows))
    if not balances:
        return None
    prior, wander = (
        unknowns.prior(materials, dict.fromkeys(unknowns.machines, _FIRST_ERROR)),
        WANDER,
    )
    estimate = prior.mean
    points = [Point(estimate, one.first_feeds(estimate)) for one in balances]
    evidence = [Likelihood.flat(len(estimate))] * len(balances)
    for sweep in track(range(_SWEEPS), "Fitting"):
        total, solutions = evidence[0].times(*evidence[1:]), []
        for balance, point, earlier in zip(balances, points, evidence, strict=True):
            others = with_prior(total.times(earlier.weighted(-1)), prior)
            point = Point(estimate, point.feeds, point.loosened if sweep > _SETTLING else 0)
            solutions.append(solved(balance, point, others, wander, {}))
        evidence = [one.evidence for one in solutions]
        information, precision = with_prior(evidence[0].times(*evidence[1:]), prior)
        covariance = torch.linalg.inv(precision)
        estimate = estimate.lerp(toward(estimate, covariance @ information), _DAMPING)
        points = [
            new.point._replace(feeds=old.feeds.lerp(new.point.feeds, _DAMPING))
            for old, new in zip(points, solutions, strict=True)
        ]
        if sweep > _SETTLING:
            each = [likelier_wander(one, wander, WANDER) for one in solutions]
            wander = {key: sum(one[key] for one in each) / len(each) for key in WANDER}
            prior = _likelier_prior(unknowns, Gaussian(estimate, covariance), prior)
    usual = estimate.view(unknowns.count, -1)[: len(unknowns.feeds)]
    feeds = torch.cat([(usual + one.feeds).exp() for one in points])
    gains = {
        name: 1 + float(gain)
        for one in solutions
        for name, chance, gain in zip(
            unknowns.scales, one.verdict.chances, one.verdict.gains, strict=True
        )
        if chance > _FAULTY
    }
    sorts = sorted({n for one in balances for n in one.rows.sort.tolist() if n >= 0})
    return Fit(Gaussian(estimate, covariance), prior, feeds.mean(0), len(feeds), sorts, gains)


def _likelier_prior(unknowns: Unknowns, posterior: Gaussian, prior: Gaussian) -> Gaussian:
    """A machine's offsets get one deviation for the constant, and one for all that varies."""
    mean, left, variances = (
        one.view(unknowns.count, -1)
        for one in (posterior.mean, posterior.covariance.diag(), prior.covariance)
    )
    result = zeros(*variances.shape) + variances
    for name in unknowns.machines:
        slots, ways = unknowns.slots[name], unknowns.bases[name].contrasts.shape[1]
        for own in (slice(slots.start, slots.start + ways), slice(slots.start + ways, slots.stop)):
            determined = float((1 - left[own] / variances[own]).sum())
            result[own] = likelier(float(mean[own].square().sum()), determined, _FIRST_ERROR) ** 2
    return Gaussian(prior.mean, result.flatten())

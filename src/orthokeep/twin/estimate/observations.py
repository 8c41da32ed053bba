"""Readings as rows of a linear model of the flows in the window."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.gaussians import Gaussian, Likelihood, tensor, zeros
from orthokeep.twin.messages import Band

T = TypeVar("T")

_WILD = 8.0  # deviations from the forecast, beyond which a reading loses weight
_LEAST_COVERED = 0.6
STUCK_READINGS = 15


class Row(NamedTuple):
    weights: Tensor  # (steps, materials)
    value: float
    variance: float
    last: int  # the last step of the window that it covers
    readings: int = 1


def _by_steps(
    readings: Mapping[float, T], every: int, at: Horizon
) -> Iterator[tuple[slice, list[T]]]:
    seconds, groups = at.window.seconds, defaultdict(list)
    width = max(every // seconds, 1)
    for time, value in sorted(readings.items()):
        groups[int((time + min(every, seconds) / 2) // seconds) - at.first].append(value)
    for start, values in groups.items():
        if start >= 0 and start + width <= at.window.steps:
            yield slice(start, start + width), values


def scale_rows(readings: Mapping[float, float], every: int, noise: float, at: Horizon) -> list[Row]:
    """The mean of a step's readings. The seconds that none covers may have carried more or less."""
    rows, lumps, totals = [], at.lumps(), at.flows.sum(1)
    for steps, values in _by_steps(readings, every, at):
        weights = zeros(*at.flows.shape)
        weights[steps] = 1 / (steps.stop - steps.start)
        unseen = max(at.window.seconds / (len(values) * every) - 1, 0)
        around = totals[max(steps.start - 1, 0) : steps.stop + 1]
        uneven = float(lumps[steps].sum() + (around.max() - around.min()) ** 2 / 8)
        variance = noise**2 / len(values) + unseen * uneven
        rows.append(Row(weights, fmean(values), variance, steps.stop - 1, len(values)))
    return rows


def camera_rows(
    readings: Mapping[float, Mapping[str, float]], miscounted: Mapping[str, float], at: Horizon
) -> list[Row]:
    rows, lumps = [], at.lumps()
    for steps, seconds in _by_steps(readings, 1, at):
        for index, material in enumerate(at.materials):
            if values := [one[material.name] for one in seconds if material.name in one]:
                weights = zeros(*at.flows.shape)
                weights[steps, index] = 1
                share = (1 + miscounted[material.name]) * max(
                    at.window.seconds / len(values), 1
                ) - 1
                variance = share * float(lumps[steps.start, index])
                rows.append(Row(weights, fmean(values), variance, steps.start))
    return rows


def likelihood(rows: Sequence[Row], at: Horizon, gain_doubt: float = 0) -> Likelihood:
    """`gain_doubt` is the deviation of a factor by which all the rows are off together."""
    if not rows:
        return Likelihood.flat(at.flows.numel())
    weights = torch.stack([row.weights.flatten() for row in rows])
    values, variances = tensor([(row.value, row.variance) for row in rows]).T
    expected, peak = weights @ at.flows.flatten(), weights @ at.peak.repeat(len(at.flows))
    doubt = variances + weights.square() @ at.lumps().flatten() + expected.maximum(peak).square()
    wildness = ((values - expected).square() / doubt / _WILD**2).clamp(min=1)
    covariance = (variances * wildness**2).diag() + gain_doubt**2 * expected.outer(expected)
    return Likelihood.of(weights, values, covariance)


def mean_over(
    readings: Mapping[float, float], every: int, noise: float, start: float, end: float
) -> Band | None:
    """If they cover most of that span."""
    overlaps = {t: min(t + every, end) - max(t, start) for t in readings if start - every < t < end}
    if (covered := sum(overlaps.values())) < _LEAST_COVERED * (end - start):
        return None
    values, weights = tensor([(readings[t], own / covered) for t, own in overlaps.items()]).T
    mean, unseen = values @ weights, max(1 - covered / (end - start), 0)
    spread = (values - mean).square() @ weights
    variance = (noise**2 + 2 * unseen * spread) * weights.square().sum()
    return float(mean), float(variance.sqrt())


def residual(rows: Sequence[Row], others: Gaussian, step: int) -> Band | None:
    """The sensor's total at that step, less what everything else says of it."""
    if not (rows := [row for row in rows if row.last == step]):
        return None
    weights = torch.stack([row.weights.flatten() for row in rows]).sum(0)
    difference = sum(row.value for row in rows) - weights @ others.mean
    variance = sum(row.variance for row in rows) + weights @ others.covariance @ weights
    return float(difference), float(variance.sqrt())


def is_stuck(readings: Mapping[float, float]) -> bool:
    """An empty belt may well read zero all the time."""
    last = [value for _, value in sorted(readings.items())][-STUCK_READINGS:]
    return len(last) == STUCK_READINGS and len(set(last)) == 1 and last[0] != 0

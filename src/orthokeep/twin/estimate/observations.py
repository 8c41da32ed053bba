"""Readings as rows of a linear model of the flows in the window."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from orthokeep.plant.description import Camera, Scale
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.gaussians import Gaussian, Likelihood, tensor, zeros
from orthokeep.twin.messages import Band

T = TypeVar("T")

_WILD = 8.0  # deviations from the forecast, beyond which a reading loses weight
STUCK_READINGS = 15


class Row(NamedTuple):
    weights: Tensor  # (steps, materials)
    value: float
    variance: float
    last: int  # the last step of the window that it covers


def _by_steps(
    readings: Mapping[float, T], every: int, at: Horizon
) -> Iterator[tuple[slice, list[T]]]:
    seconds, groups = at.window.seconds, defaultdict(list)
    width = max(every // seconds, 1)
    for time, value in sorted(readings.items()):
        groups[int((time + min(every, seconds) / 2) // seconds) - at.first].append(value)
    for start, values in groups.items():
        if start >= 0 and start + width <= at.window.past:
            yield slice(start, start + width), values


def scale_rows(readings: Mapping[float, float], scale: Scale, at: Horizon) -> list[Row]:
    """The mean of a step's readings. The seconds that none covers may have carried more or less."""
    rows, lumps = [], at.lumps()
    for steps, values in _by_steps(readings, scale.every, at):
        weights = zeros(*at.flows.shape)
        weights[steps] = 1 / (steps.stop - steps.start)
        unseen = max(at.window.seconds / (len(values) * scale.every) - 1, 0)
        variance = scale.noise**2 / len(values) + unseen * float(lumps[steps].sum())
        rows.append(Row(weights, fmean(values), variance, steps.stop - 1))
    return rows


def camera_rows(
    readings: Mapping[float, Mapping[str, float]], camera: Camera, at: Horizon
) -> list[Row]:
    rows, lumps = [], at.lumps()
    for steps, seconds in _by_steps(readings, 1, at):
        for index, material in enumerate(at.materials):
            if values := [one[material.name] for one in seconds if material.name in one]:
                weights = zeros(*at.flows.shape)
                weights[steps, index] = 1
                share = (1 + camera.noise) * max(at.window.seconds / len(values), 1) - 1
                variance = share * float(lumps[steps.start, index])
                rows.append(Row(weights, fmean(values), variance, steps.start))
    return rows


def likelihood(rows: Sequence[Row], at: Horizon) -> Likelihood:
    if not rows:
        return Likelihood.flat(at.flows.numel())
    weights = torch.stack([row.weights.flatten() for row in rows])
    values, variances = tensor([(row.value, row.variance) for row in rows]).T
    expected = weights @ at.flows.flatten()
    doubt = variances + weights.square() @ at.lumps().flatten() + expected.square()
    wildness = ((values - expected).square() / doubt / _WILD**2).clamp(min=1)
    return Likelihood.of(weights, values, variances * wildness**2)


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

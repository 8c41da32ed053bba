"""Which scale has gone off, since when, and by how much.

Each hypothesis is that one scale's gain has stepped or ramped from some block on, by an amount that
is Gaussian. The readings give each its exact probability, beside that of no fault at all, and those
that a machine has shifted or a camera misses something instead. A scale that was named has a gain
that wanders freely.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.twin.calibration.balance import Balance, Linear
from orthokeep.twin.gaussians import tensor, zeros

OFF = 0.04  # of the gain, from which a scale counts as faulty

_SIZE, _SHIFT = 0.2, 0.6  # deviations of a gain's change, and of a machine's log-odds
_RAMPS = (1, 8, 24)  # blocks
_CHANCE, _CHANCE_OF_A_SHIFT = 0.03, 0.002  # of one scale's fault, and one exit's, in the window
_LEAST_BLOCKS = 2  # for which a fault must have shown
_RECENT = 15  # blocks
_WALK, _RAMP = 0.012, 0.006  # deviations of a named scale's gain after a block


class Verdict(NamedTuple):
    explained: Tensor  # the part of each reading that faults explain, on average
    chances: Tensor  # for each scale, that it is now faulty
    gains: Tensor  # for each scale, the mean of its gain less 1
    variances: Tensor
    onsets: Tensor  # for each scale, the likeliest block number
    resolutions: Tensor  # for each scale; see `ScaleCheck`
    unseen: float  # the chance that the scales weigh something which the cameras miss


def verdict(balance: Balance, linear: Linear, precision: Tensor, residuals: Tensor) -> Verdict:
    """`precision` is the inverse of the residuals' covariance, with no further fault."""
    rows, count, numbers = balance.rows, len(balance.unknowns.scales), tensor(balance.rows.numbers)
    onsets = numbers[sorted({0, *range(len(numbers) - 1, 0, -2), max(len(numbers) - 2, 0)})]
    ages = numbers[:, None] - onsets + 1
    shapes = torch.cat([(ages / ramp).clamp(0, 1) for ramp in _RAMPS], 1)  # (blocks, shapes)
    steps = shapes[:, : len(onsets)]
    by_scale = linear.expected[:, None] * (rows.scale[:, None] == torch.arange(count))
    of_scales = (by_scale[:, :, None] * shapes[rows.block, None]).flatten(1)
    of_machines = (linear.shifts[:, :, None] * steps[rows.block, None]).flatten(1)
    of_unseen = (linear.unseen[:, :, None] * steps[rows.block, None]).flatten(1)
    signatures = torch.cat([_SIZE * of_scales, _SHIFT * of_machines, _SIZE * of_unseen], 1)
    priors = [_CHANCE / shapes.shape[1]] * of_scales.shape[1]
    priors += [_CHANCE_OF_A_SHIFT / len(onsets)] * of_machines.shape[1]
    priors += [_CHANCE / len(onsets)] * of_unseen.shape[1]

    weighted = precision @ signatures
    slopes, curvatures = residuals @ weighted, (signatures * weighted).sum(0)
    # If even the best hypothesis fits badly, the noise is larger than was assumed.
    explained = torch.cat([slopes.square() / (1 + curvatures), zeros(1)])
    misfit = ((residuals @ precision @ residuals - explained.max()) / len(residuals)).clamp(min=1)
    variances = 1 / (1 + curvatures / misfit)
    sizes = slopes / misfit * variances
    odds = tensor(priors).log() + (sizes.square() / variances + variances.log()) / 2
    chances = torch.cat([odds, zeros(1)]).softmax(0)[:-1]

    def own(values: Tensor) -> Tensor:
        return values[: of_scales.shape[1]].view(count, shapes.shape[1])

    chance, gain = own(chances), _SIZE * own(sizes) * shapes[-1]
    mean, square = (
        (chance * gain).sum(1),
        gain.square() + own(variances) * (_SIZE * shapes[-1]) ** 2,
    )
    shown = ((ages > 0).sum(0) >= _LEAST_BLOCKS).repeat(len(_RAMPS))
    return Verdict(
        signatures @ (chances * sizes),
        (chance * (gain.abs() > OFF) * shown).sum(1),
        mean,
        ((chance * square).sum(1) - mean.square()).clamp(min=0),
        onsets[chance.argmax(1) % len(onsets)],
        _SIZE * own(variances)[:, (ages[-1] - _RECENT).abs().argmin()].sqrt(),
        float((chances * (sizes > 0))[len(chances) - of_unseen.shape[1] :].sum()),
    )


def gain_kernel(numbers: Tensor, onset: float) -> Tensor:
    """The covariance between blocks of a named scale's gain: a step, a ramp and a random walk."""
    ages = (numbers - max(onset, float(numbers[0])) + 1).clamp(min=0)
    earlier, since = torch.minimum(ages[:, None], ages), (ages > 0).double()
    # The integral of a random walk, so that a ramp may end.
    ramp = earlier.square() * (3 * torch.maximum(ages[:, None], ages) - earlier) / 6
    return _SIZE**2 * since.outer(since) + _WALK**2 * earlier + (_RAMP / 4) ** 2 * ramp


def of_named(
    balance: Balance, linear: Linear, onsets: Mapping[str, int]
) -> dict[str, tuple[Tensor, Tensor]]:
    """For each, its `gain_kernel`, and the readings' slopes in its gain in each block."""
    rows, numbers = balance.rows, tensor(balance.rows.numbers)
    in_block, scales = rows.block[:, None] == torch.arange(len(numbers)), balance.unknowns.scales
    return {
        name: (
            gain_kernel(numbers, onset),
            (linear.expected * (rows.scale == scales.index(name)))[:, None] * in_block,
        )
        for name, onset in onsets.items()
    }

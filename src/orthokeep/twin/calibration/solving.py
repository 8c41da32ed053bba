"""A Gauss-Newton step for the unknowns of some blocks, given what is known from others."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.twin.calibration import faults
from orthokeep.twin.calibration.balance import Balance, Linear
from orthokeep.twin.calibration.faults import Verdict
from orthokeep.twin.gaussians import Gaussian, Likelihood, zeros

_OUTLIER = 4.0  # standard deviations
_LONGEST_STEP, _ORDINARY = 1.0, 0.5  # in any logarithm, and in that of a feed's flow


class Point(NamedTuple):
    """Where a balance is linearised."""

    estimate: Tensor
    feeds: Tensor
    loosened: Tensor | float = 0  # a further variance for each reading that is an outlier


class Solution(NamedTuple):
    point: Point  # for the next step
    posterior: Gaussian
    evidence: Likelihood  # of these blocks alone
    linear: Linear
    inverse: Tensor  # the precision of the readings, given the lasting unknowns
    precision: Tensor  # of the readings, before they are seen
    pull: Tensor  # that times their residuals
    verdict: Verdict
    gains: dict[str, Gaussian]  # of each named scale in each block, less 1


def solved(
    balance: Balance,
    point: Point,
    known: Likelihood,
    wander: Mapping[str, float],
    onsets: Mapping[str, int],
) -> Solution:
    """`known` includes the prior. `onsets` has the scales that were named as faulty."""
    feed_mean = balance.first_feeds(point.estimate)
    linear = balance.linearised(point.estimate, point.feeds, feed_mean)
    named = faults.of_named(balance, linear, onsets)
    noise = linear.noise + (zeros(len(linear.values)) + point.loosened).diag()
    noise = sum((wander[key] ** 2 * one for key, one in linear.wanders.items()), noise)
    noise = sum((slopes @ kernel @ slopes.T for kernel, slopes in named.values()), noise)
    inverse = _inverse(noise)
    weighted = inverse @ linear.slopes
    covariance = _inverse(known.precision + (information := linear.slopes.T @ weighted))
    precision = inverse - weighted @ covariance @ weighted.T
    residuals = linear.values - linear.slopes @ torch.linalg.solve(
        known.precision, known.information
    )

    verdict = faults.verdict(balance, linear, precision, residuals)
    evidence = Likelihood(
        (linear.values - verdict.explained) @ weighted, (information + information.T) / 2
    )
    mean = covariance @ (known.information + evidence.information)
    pull = precision @ (residuals - verdict.explained)
    gains = {
        name: Gaussian(
            kernel @ slopes.T @ pull, kernel - kernel @ slopes.T @ precision @ slopes @ kernel
        )
        for name, (kernel, slopes) in named.items()
    }
    # Each reading against all the others.
    alone = 1 / precision.diag() - point.loosened
    surprise = (pull / precision.diag()).square()
    loosened = (surprise - alone).where(surprise > _OUTLIER**2 * alone, 0)
    # Slopes that followed the feed's ordinary wander would be correlated with the residuals. That
    # favours whatever explains them most cheaply, such as more of what goes to one scale.
    feeds = feed_mean + F.softshrink(balance.feed_change(linear, pull, wander), _ORDINARY)
    following = Point(toward(point.estimate, mean), toward(point.feeds, feeds), loosened)
    return Solution(
        following,
        Gaussian(mean, covariance),
        evidence,
        linear,
        inverse,
        precision,
        pull,
        verdict,
        gains,
    )


def toward(start: Tensor, end: Tensor) -> Tensor:
    return start + (end - start).clamp(-_LONGEST_STEP, _LONGEST_STEP)


def with_prior(evidence: Likelihood, prior: Gaussian) -> Likelihood:
    """The prior's covariance is given as its diagonal."""
    return evidence.times(Likelihood(prior.mean / prior.covariance, (1 / prior.covariance).diag()))


def likelier_wander(
    solution: Solution, wander: Mapping[str, float], guess: Mapping[str, float]
) -> dict[str, float]:
    """A step toward the deviations under which the readings are likeliest."""
    pull, result = solution.pull, {}
    for key, shape in solution.linear.wanders.items():
        variance = wander[key] ** 2
        seen, expected = (
            variance * pull @ shape @ pull,
            variance * (solution.precision * shape).sum(),
        )
        result[key] = likelier(variance * float(seen), float(expected), guess[key])
    return result


def likelier(squares: float, determined: float, guess: float) -> float:
    """A deviation, from a sum of squares of so many well-determined values (MacKay's update)."""
    return ((squares + 3 * guess**2) / (max(determined, 0) + 3)) ** 0.5


def _inverse(matrix: Tensor) -> Tensor:
    root, failed = torch.linalg.cholesky_ex(matrix)
    return torch.linalg.pinv(matrix, hermitian=True) if failed else torch.cholesky_inverse(root)

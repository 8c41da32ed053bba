"""Forgetting, stability and plasticity (Eq. 2 to 5)."""

from collections.abc import Sequence
from statistics import fmean

_CONVERGED = 0.95


def forgetting(scores: Sequence[Sequence[float]]) -> float:
    """Eq. 2 and 3: how far the old tasks have fallen from their best, on average.

    Each row holds the old tasks' scores at one time, and the last row is now.
    """
    *earlier, now = scores
    return fmean(max(row[task] for row in earlier) - score for task, score in enumerate(now))


def stability(scores: Sequence[Sequence[float]]) -> float:
    """Eq. 4. It exceeds 1 where the old tasks have improved."""
    return 1 - forgetting(scores)


def convergence(curve: Sequence[float]) -> int:
    """The number of rounds after which the new task first reaches 95% of its best score."""
    return next(i for i, score in enumerate(curve, 1) if score >= _CONVERGED * max(curve))


def plasticity(curve: Sequence[float]) -> float:
    """Eq. 5: the score at convergence, over the rounds it took. `curve` has one for each round."""
    rounds = convergence(curve)
    return curve[rounds - 1] / rounds

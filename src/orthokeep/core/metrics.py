"""The task-by-task accuracy matrix, and forgetting, stability and plasticity (Eq. 2 to 5)."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import TypeVar

from orthokeep.errors import InputError

Task = TypeVar("Task")

_CONVERGED = 0.95


def accuracy_matrix(
    tasks: Sequence[Task], learn: Callable[[Task], object], score: Callable[[Task], float]
) -> list[list[float]]:
    """Learn the tasks in turn. Row i holds the score of every task after learning task i."""
    matrix = []
    for task in tasks:
        learn(task)
        matrix.append([float(score(other)) for other in tasks])
    return matrix


def forgetting(matrix: Sequence[Sequence[float]]) -> float:
    """Eq. 2 and 3: how far the tasks before the last have fallen from their best, on average.

    A task's best is taken from the row in which it was learned onward, so the upper triangle of
    the accuracy matrix may be left out.

    >>> forgetting([[1.0], [0.75, 1.0]])
    0.25
    """
    if len(matrix) < 2:
        raise InputError("forgetting needs the scores after at least two tasks")
    *earlier, now = matrix
    return fmean(
        max(row[task] for row in earlier[task:]) - now[task] for task in range(len(earlier))
    )


def stability(matrix: Sequence[Sequence[float]]) -> float:
    """Eq. 4: one minus the forgetting. It exceeds 1 where the old tasks have improved."""
    return 1 - forgetting(matrix)


def convergence(curve: Sequence[float]) -> int:
    """The number of rounds after which the new task first reaches 95% of its best score."""
    return next(i for i, score in enumerate(curve, 1) if score >= _CONVERGED * max(curve))


def plasticity(curve: Sequence[float]) -> float:
    """Eq. 5: the new task's score when it first reaches 95% of its best, over the rounds it took.

    `curve` holds its score after each round, such as an epoch.

    >>> plasticity([0.5, 0.8, 0.8])
    0.4
    """
    if not len(curve):
        raise InputError("plasticity needs the score after at least one round")
    rounds = convergence(curve)
    return curve[rounds - 1] / rounds

"""The one search that every tuned method gets."""

import math
from collections.abc import Callable, Iterator, Sequence

from orthokeep.study.comparison import runs
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.methods import Knobs, Method
from orthokeep.study.comparison.task import Task

MOST_TRIALS = 14
_RETREAT, _MOST_RETREATS = {"locating": 0.1, "naming": 0.1}, 3

# What moves together, and by what factor. A memory that protects more needs larger steps.
_MOVES: tuple[Knobs, ...] = (
    {"locating": 10**0.5, "naming": 10**0.5},
    {"damping": 0.1, "locating": 10**0.5, "naming": 10**0.5},
    {"strength": 10},
    {"locating": 10**-0.5},
    {"naming": 10**0.5},
    {"damping": 0.1},
)


def tuned(name: str, method: Method, task: Task, journal: Journal) -> Knobs:
    """The method's best settings on the validation images."""

    def trial(knobs: Knobs) -> float:
        learner = method.learner(knobs)
        if not runs.learn_all(learner, task, f"Tuning {name}"):
            return 0.0
        return runs.validated(learner.adapter, task)["f1"]

    def score(knobs: Knobs) -> float:
        key = "-".join([name, *(f"{knob}{value:g}" for knob, value in knobs.items())])
        return journal.once(f"trials/{key}", lambda: trial(knobs))

    unlearned = runs.validated(method.base.adapter, task)["f1"]
    start = method.start if task.has_boxes else method.start | {"locating": 0.0}
    return tune(start, score, unlearned)


def tune(start: Knobs, score: Callable[[Knobs], float], unlearned: float) -> Knobs:
    """Climb on a logarithmic grid from `start`, until no move gains or the trials run out."""
    tried = [(start, score(start))]
    # Rates that do more harm than good all score alike, which leaves no slope to climb.
    while tried[-1][1] <= unlearned and len(tried) <= min(_MOST_RETREATS, MOST_TRIALS - 1):
        slower = _moved(tried[-1][0], _RETREAT, _on_grid)
        tried.append((slower, score(slower)))
    best, settled = max(reversed(tried), key=lambda trial: trial[1])[0], None
    while best != settled:
        settled, best = best, climb(best, [*_moves(start)], score, tried, _on_grid, MOST_TRIALS)
    return best


def climb(
    best: Knobs,
    moves: Sequence[Knobs],
    score: Callable[[Knobs], float],
    tried: list[tuple[Knobs, float]],
    rounded: Callable[[float], float],
    most_trials: float = math.inf,
) -> Knobs:
    """Repeat each move in turn for as long as it gains. New trials are added to `tried`."""

    def gains(knobs: Knobs) -> bool:
        if len(tried) >= most_trials or any(knobs == earlier for earlier, _ in tried):
            return False
        bar = max(value for _, value in tried)
        tried.append((knobs, score(knobs)))
        return tried[-1][1] > bar

    for move in moves:
        while gains(candidate := _moved(best, move, rounded)):
            best = candidate
    return best


def _moves(knobs: Knobs) -> Iterator[Knobs]:
    for move in _MOVES:
        if move.keys() <= knobs.keys():
            yield move
            yield {key: 1 / factor for key, factor in move.items()}


def _moved(knobs: Knobs, move: Knobs, rounded: Callable[[float], float]) -> Knobs:
    return knobs | {key: rounded(knobs[key] * factor) for key, factor in move.items()}


def _on_grid(value: float) -> float:
    """The nearest of 1, 3, 10, 30 and so on."""
    return float(f"{10 ** (round(2 * math.log10(value)) / 2):.0e}") if value else 0.0

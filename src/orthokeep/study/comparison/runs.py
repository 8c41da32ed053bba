"""Streaming images through a learner, and scoring it on the way."""

from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

import torch

from orthokeep.core import metrics
from orthokeep.progress import track
from orthokeep.study.comparison.methods import Learner
from orthokeep.study.comparison.task import Task
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.models.inference.detection import detect_in
from orthokeep.vision.models.inference.features import mixed_precision_features, view_features
from orthokeep.vision.models.inference.views import view_of
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.runtime import seeded
from orthokeep.vision.scoring import Scorer, Scores

EVERY = 15  # images between evaluations, as in the paper
_SHOWN = 3


class Point(Scores):
    """Scores on the test images, after so many streamed images."""

    images: int
    old_task: dict[str, float]  # each old class's F1 on the test images without the new class


class Run(TypedDict):
    curve: list[Point]  # the first point is before any learning
    diverged: bool
    shown: list[list[tuple[list[float], int, float]]]  # final box, class and score, by sample frame


class Outcome(TypedDict):
    f1: float
    best_f1: float
    new_f1: float
    stability: float
    plasticity: float | None  # these two are None for a run that is not a stream
    learned_after: int | None  # images; also None if the new class was never learned


def shown_frames(task: Task) -> list[int]:
    """The test images that the report draws: a few, spread over those with the new class."""
    showing = [index for index, sample in enumerate(task.test) if task.new in sample.names]
    return showing[:: max(len(showing) // _SHOWN, 1)][:_SHOWN]


@torch.no_grad()
def detections(adapter: Predictor, samples: Sequence[Sample]) -> list[Detections]:
    # Running a learning backbone again at every evaluation is most of a comparison's time.
    features = view_features if adapter.frozen_key else mixed_precision_features
    return [detect_in(adapter, features(adapter, [view_of(adapter, s)]), s.size) for s in samples]


def tested(adapter: Predictor, task: Task, images: int) -> Run:
    """A run of one point."""
    found = detections(adapter, task.test)
    scores = Scorer(adapter.classes, task.test, found).scores(adapter.thresholds())
    old = task.without_new(task.test)
    on_old = [one for one, s in zip(found, task.test, strict=True) if task.new not in s.names]
    old_scores = Scorer(adapter.classes, old, on_old).scores(adapter.thresholds())["classes"]
    old_task = {name: old_scores[name]["f1"] for name in class_names(old)}
    shown = [
        list(zip(one.boxes.tolist(), one.classes.tolist(), one.scores.tolist(), strict=True))
        for one in (adapter.confident(found[index]) for index in shown_frames(task))
    ]
    point: Point = {**scores, "images": images, "old_task": old_task}
    return {"curve": [point], "diverged": False, "shown": shown}


def stream(learner: Learner, task: Task, before: Point, label: str, every: int = EVERY) -> Run:
    curve, finite = [before], True
    with seeded(0):
        for count, sample in enumerate(track(task.stream, label), 1):
            finite = finite and learner.step(sample)
            if count % every == 0 or count == len(task.stream):
                last = tested(learner.adapter, task, count)
                curve += last["curve"]
    return {"curve": curve, "diverged": not finite, "shown": last["shown"]}


def learn_all(learner: Learner, task: Task, label: str) -> bool:
    """The whole stream, with no scoring. False if the learner diverges."""
    with seeded(0):
        return all(map(learner.step, track(task.stream, label)))


def validated(adapter: Predictor, task: Task) -> Scores:
    found = detections(adapter, task.validation)
    return Scorer(adapter.classes, task.validation, found).scores(adapter.thresholds())


def outcome(curve: Sequence[Point], new: str, *, streamed: bool = True) -> Outcome:
    first, last = curve[0], curve[-1]
    learning = [point["classes"][new]["f1"] for point in curve[1:]]
    learned = streamed and max(learning) > 0
    return {
        "f1": last["f1"],
        "best_f1": max(point["f1"] for point in curve),
        "new_f1": learning[-1],
        "stability": fmean(
            metrics.stability([[before], [last["old_task"][name]]])
            for name, before in first["old_task"].items()
        ),
        "plasticity": metrics.plasticity(learning) if streamed else None,
        "learned_after": curve[metrics.convergence(learning)]["images"] if learned else None,
    }

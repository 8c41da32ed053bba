"""`demo`: the whole story on the simulated plant, with nothing to download."""

from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import TypedDict

import torch

from orthokeep import progress
from orthokeep.core.memory.settings import Settings
from orthokeep.io.files import StrPath
from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator.recording import record
from orthokeep.study.comparison.experiment import Experiment
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.results import MethodResult, Results
from orthokeep.study.comparison.task import Task
from orthokeep.study.demonstration.weighing import Weight, weigh_minutes
from orthokeep.vision.data import DataSet
from orthokeep.vision.devices import choose_device, seeded
from orthokeep.vision.models.memory import memory_settings
from orthokeep.vision.training.pipeline import Recipe

_NEW = "can"
_IMAGE_SIZE = 320


@dataclass(frozen=True)
class _Size:
    old: int = 1000  # frames, as are the next four
    stream: int = 1000
    validation: int = 50
    test: int = 120
    remembered: int = 200
    steps: int = 1500
    evaluations: int = 5


SIZE = _Size()


class Demonstrated(TypedDict):
    results: Results
    minute: dict[str, Weight]  # the last one, as the protected model weighs it


def demo(out: StrPath = "demo", *, seed: int = 0, device: str | None = None) -> Demonstrated:
    """Simulate, train without cans, then learn them with and without protection.

    It starts a second process, so a script must call it under `if __name__ == "__main__"`.
    """
    out, place = Path(out), choose_device(device)
    journal = Journal(out / "progress", {"seed": seed, "demo": repr(SIZE)})
    recipe = Recipe("tiny", _IMAGE_SIZE, seed, place, steps=SIZE.steps)
    settings = memory_settings("auto", None).model_copy(update={"samples": SIZE.remembered})
    every = SIZE.stream // SIZE.evaluations

    with ProcessPoolExecutor(1, get_context("spawn"), progress.silence) as helper:
        task = _film(out / "without-cans", out / "with-cans", seed, helper)
        experiment = Experiment(task, recipe, settings, journal)
        baseline = helper.submit(_unprotected, task, recipe, settings, journal, every)
        with _one_thread(), experiment.cache:
            protected, learner = experiment.test("auto", experiment.method("auto"), {}, every)
        found = {"auto": protected, "unprotected": baseline.result()}

    assert learner.lesson
    with seeded(seed):
        learner.lesson.model().save(out / "model.safetensors")
    with experiment.cache:
        results = experiment.publish(found, "simulated belt", "mixed", out)
        (weights,) = weigh_minutes(learner.adapter, task, out / "with-cans", task.test[-60:])
    return {"results": results, "minute": weights}


def _film(before: Path, after: Path, seed: int, helper: Executor) -> Task:
    """Record the belt before and after cans appear, both at once."""
    layout, job = read_layout(), None
    if not before.exists():
        sizes = {"train": SIZE.old, "val": SIZE.validation}
        job = helper.submit(record, layout.without({_NEW}), before, sizes, 2 * seed)
    if not after.exists():
        sizes = {"train": SIZE.stream, "val": SIZE.validation, "test": SIZE.test}
        record(layout, after, sizes, 2 * seed + 1)
    if job:
        job.result()
    first, second = DataSet(before), DataSet(after)
    validation = first.read("val") + second.read("val")
    return Task(_NEW, first.training(), second.training(), validation, second.testing())


def _unprotected(
    task: Task, recipe: Recipe, settings: Settings, journal: Journal, every: int
) -> MethodResult:
    with _one_thread(), (experiment := Experiment(task, recipe, settings, journal)).cache:
        return experiment.test("unprotected", experiment.method("unprotected"), {}, every)[0]


@contextmanager
def _one_thread() -> Iterator[None]:
    """A step on one small image gains little from more, so two learners run side by side."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)

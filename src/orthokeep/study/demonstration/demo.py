"""`demo`: the whole story on the simulated plant, with nothing to download."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from orthokeep.core.memory.memory import retuned
from orthokeep.io.files import StrPath
from orthokeep.plant.layout import read_layout
from orthokeep.plant.simulator.recording import record
from orthokeep.study.comparison.experiment import Experiment
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.results import Results
from orthokeep.study.comparison.task import Task
from orthokeep.study.demonstration.weighing import Weight, weigh_minutes
from orthokeep.vision.data import DataSet
from orthokeep.vision.devices import choose_device
from orthokeep.vision.learning.memory import memory_settings
from orthokeep.vision.learning.training.pipeline import Recipe
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime import seeded

BASE = Path(__file__).with_name("base.safetensors")  # `make demo-model` trains it again
_NEW = "can"


@dataclass(frozen=True)
class _Size:
    stream: int = 30  # frames, as are the next two
    validation: int = 60
    test: int = 120
    evaluations: int = 3


SIZE = _Size()


class Demonstrated(TypedDict):
    results: Results
    minute: dict[str, Weight]  # the last one, as the protected model weighs it


def demo(out: StrPath = "demo", *, seed: int = 0, device: str | None = None) -> Demonstrated:
    """Film a belt with cans, and teach them to a detector, with and without protection."""
    out, place = Path(out), choose_device(device)
    journal = Journal(out / "progress", {"seed": seed, "demo": repr(SIZE)})
    base, task = base_model(place), _film(out / "with-cans", seed)
    settings = memory_settings("auto", None)
    base.save(journal.folder / "base.safetensors")
    recipe = Recipe(*base.adapter.network_summary(), seed, place)
    experiment = Experiment(task, recipe, settings, journal)
    every = SIZE.stream // SIZE.evaluations

    with experiment.cache:
        protected, learner = experiment.test("auto", experiment.method("auto"), {}, every)
        plain, _ = experiment.test("unprotected", experiment.method("unprotected"), {}, every)
        assert learner.lesson
        with seeded(seed):
            learner.lesson.model().save(out / "model.safetensors")
        found = {"auto": protected, "unprotected": plain}
        results = experiment.publish(found, "simulated belt", "mixed", out)
        (weights,) = weigh_minutes(learner.adapter, task, out / "with-cans", task.test[-60:])
    return {"results": results, "minute": weights}


def base_model(device: object) -> Model:
    """With the usual budget. The stored one is small only so that the file is."""
    base, budget = Model.load(BASE, device), memory_settings("auto", None).budget
    return replace(base, memory=retuned(base.required_memory, budget=budget or 0))


def _film(folder: Path, seed: int) -> Task:
    if not folder.exists():
        sizes = {"train": SIZE.stream, "val": SIZE.validation, "test": SIZE.test}
        record(read_layout(), folder, sizes, 2 * seed + 1)  # the base model's belt had the seed 0
    film = DataSet(folder)
    return Task(_NEW, [], film.training(), film.read("val"), film.testing())

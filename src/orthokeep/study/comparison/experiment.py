"""One base detector on one task, and the methods' results on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.statistics import Statistics
from orthokeep.study.comparison import advice, costs, runs
from orthokeep.study.comparison.inputs import Inputs
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.learners import Knobs, Method, Projected, make_method
from orthokeep.study.comparison.report import write_report
from orthokeep.study.comparison.results import VERSION, MethodResult, Results, write_tables
from orthokeep.study.comparison.task import Task
from orthokeep.study.comparison.tuning import tuned
from orthokeep.vision.data import Sample
from orthokeep.vision.devices import seeded
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.lesson.memory import memorise
from orthokeep.vision.model import Model
from orthokeep.vision.training.pipeline import choose_threshold, fit, new_model

_TIMED_STEPS = 12


@dataclass(frozen=True)
class Training:
    backbone: str
    image_size: int | None
    seed: int
    device: torch.device
    steps: int | None = None  # by default, as many as `train` takes

    def run(
        self, samples: Sequence[Sample], validation: Sequence[Sample], *, boxes: bool = True
    ) -> tuple[Adapter, Statistics | None]:
        with seeded(self.seed):
            detector = new_model(samples, self.backbone, self.image_size, self.device, boxes=boxes)
            statistics = fit(detector, samples, self.seed, self.steps)
        choose_threshold(detector, validation)
        return detector, statistics


class Experiment:
    """Trains the base detector, with the default memory under `settings`, unless that is done."""

    def __init__(
        self, task: Task, training: Training, settings: Settings, journal: Journal
    ) -> None:
        self.task, self.training, self.journal = task, training, journal
        self.budget, self.inputs = int(settings.budget or 0), Inputs()
        path = journal.folder / "base.safetensors"
        if not path.exists():
            detector, statistics = training.run(
                task.old, task.without_new(task.validation), boxes=task.has_boxes
            )
            with seeded(training.seed):
                memory = memorise(detector, task.old, settings, statistics=statistics)
            Model(detector, memory).save(path)
        self.base = Model.load(path, training.device)
        self.before = journal.once(
            "before", partial(runs.tested, self.base.detector, task, self.inputs, 0)
        )

    def method(self, name: str) -> Method:
        return make_method(
            name, self.base, self.task, self.inputs, self.budget, self.journal.folder
        )

    def result(self, name: str) -> MethodResult:
        """Tune a method and test it, or retrain."""
        if name == "retrain":
            return self._retrained()
        method = self.method(name)
        knobs = tuned(name, method, self.journal) if method.start else {}
        return self.test(name, method, knobs)[0]

    def test(
        self, name: str, method: Method, knobs: Knobs, every: int = runs.EVERY
    ) -> tuple[MethodResult, Adapter]:
        """Also returns the detector that has learned."""
        task, learner = self.task, method.learner(knobs)
        run = runs.stream(learner, task, self.inputs, self.before["curve"][0], name, every)
        sgd = self.method("sgd").learner({"locating": 0, "naming": 0})
        result: MethodResult = {
            **runs.outcome(run["curve"], task.new),
            **run,
            "settings": knobs,
            "validation_f1": runs.validated(learner.detector, task, self.inputs)["f1"],
            "cost": costs.measure(method.learner(knobs), sgd, task.stream[:_TIMED_STEPS]),
        }
        return result, learner.detector

    def publish(self, found: dict[str, MethodResult], data: str, stream: str, out: Path) -> Results:
        """Write the recommended model, the tables and the report."""
        unlearned = runs.validated(self.base.detector, self.task, self.inputs)["f1"]
        chosen, model = (
            advice.choose(found, self.budget, unlearned),
            out / "recommended.safetensors",
        )
        if chosen and isinstance(method := self.method(chosen), Projected):
            method.model(found[chosen]["settings"]).save(model)
        else:
            model.unlink(missing_ok=True)
        results: Results = {
            "version": VERSION,
            "data": data,
            "new": self.task.new,
            "stream": stream,
            "backbone": self.training.backbone,
            "budget": self.budget,
            "images": self.task.sizes(),
            "before": self.before["curve"][0],
            "methods": found,
            "recommendation": advice.recommend(chosen, found, self.budget, model, unlearned),
        }
        write_tables(results, out)
        write_report(results, self.task, self.before, out / "report.html")
        return results

    def _retrained(self) -> MethodResult:
        detector, _ = self.training.run(
            self.task.everything(), self.task.validation, boxes=self.task.has_boxes
        )
        run = runs.tested(detector, self.task, self.inputs, len(self.task.stream))
        run["curve"].insert(0, self.before["curve"][0])
        outcome = runs.outcome(run["curve"], self.task.new, streamed=False)
        return {**outcome, **run, "settings": {}, "validation_f1": None, "cost": None}

"""One base model on one task, and the methods' results on it."""

from functools import partial
from pathlib import Path

from orthokeep.core.memory.settings import Settings
from orthokeep.study.comparison import advice, costs, runs
from orthokeep.study.comparison.journal import Journal
from orthokeep.study.comparison.methods import Knobs, Learner, Method, Projected, make_method
from orthokeep.study.comparison.report import write_report
from orthokeep.study.comparison.results import VERSION, MethodResult, Results, write_tables
from orthokeep.study.comparison.task import Task
from orthokeep.study.comparison.tuning import tuned
from orthokeep.vision.learning.memory import make_memory, remembering
from orthokeep.vision.learning.targets.new_classes import with_classes_of
from orthokeep.vision.learning.training.pipeline import Recipe, fine_tune
from orthokeep.vision.models.inference.features import FeatureCache
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.pytorch.adapter import Adapter
from orthokeep.vision.models.saving.storage import file_name, remove
from orthokeep.vision.runtime import seeded

_TIMED_STEPS = 12


class Experiment:
    """Makes the base model, with the default memory under `settings`, unless that is done.

    The base is the model that is `given`, or else one that the `recipe` trains. Use the experiment
    inside `with experiment.cache`, so that all methods share the images' features.
    """

    def __init__(
        self,
        task: Task,
        recipe: Recipe,
        settings: Settings,
        journal: Journal,
        given: Adapter | None = None,
    ) -> None:
        self.task, self.recipe, self.journal, self.given = task, recipe, journal, given
        self.budget, self.cache = int(settings.budget or 0), FeatureCache(varied=False)
        path = journal.folder / (file_name(given, "base") if given else "base.safetensors")
        if not path.exists():
            self._base(settings).save(path)
        self.base = Model.load(path, recipe.device, like=given)
        with self.cache:
            self.before = journal.once("before", partial(runs.tested, self.base.adapter, task, 0))

    def _base(self, settings: Settings) -> Model:
        task, seed = self.task, self.recipe.seed
        if self.given:
            with seeded(seed):
                return remembering(Model(self.given), task.old, settings, self_labelled=False)
        with seeded(seed):
            adapter, statistics, _ = self.recipe.train(task.old, task.without_new(task.validation))
        with seeded(seed):
            return Model(adapter, make_memory(adapter, task.old, settings, statistics=statistics))

    def method(self, name: str) -> Method:
        return make_method(name, self.base, self.task, self.budget, self.journal.folder)

    def result(self, name: str) -> MethodResult:
        """Tune a method and test it, or retrain."""
        if name == "retrain":
            return self._retrained()
        method = self.method(name)
        knobs = tuned(name, method, self.task, self.journal) if method.start else {}
        return self.test(name, method, knobs)[0]

    def test(
        self, name: str, method: Method, knobs: Knobs, every: int = runs.EVERY
    ) -> tuple[MethodResult, Learner]:
        """Also returns the learner, which has seen the stream."""
        task, learner = self.task, method.learner(knobs)
        if learner.lesson and not knobs and self.base.schedule.epochs:
            every = len(task.stream)  # each point of its curve would be a whole lesson
        run = runs.stream(learner, task, self.before["curve"][0], name, every)
        sgd = self.method("sgd").learner({"locating": 0, "naming": 0})
        result: MethodResult = {
            **runs.outcome(run["curve"], task.new),
            **run,
            "settings": knobs,
            "validation_f1": runs.validated(learner.adapter, task)["f1"],
            "cost": costs.measure(method.learner(knobs), sgd, task.stream[:_TIMED_STEPS]),
        }
        return result, learner

    def publish(self, found: dict[str, MethodResult], data: str, stream: str, out: Path) -> Results:
        """Write the recommended model, the tables and the report."""
        unlearned = runs.validated(self.base.adapter, self.task)["f1"]
        chosen = advice.choose(found, self.budget, unlearned)
        model = out / file_name(self.base.adapter, "recommended")
        if chosen and isinstance(method := self.method(chosen), Projected):
            method.model(found[chosen]["settings"]).save(model)
        else:
            remove(model, self.base.adapter)
        results: Results = {
            "version": VERSION,
            "data": data,
            "new": self.task.new,
            "stream": stream,
            "backbone": self.base.adapter.network_summary()[0],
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
        task, seed = self.task, self.recipe.seed
        with seeded(seed):
            if self.given:
                adapter = with_classes_of(self.given, task.stream)
                fine_tune(adapter, task.everything(), task.validation, seed)
            else:
                adapter = self.recipe.train(task.everything(), task.validation).adapter
        run = runs.tested(adapter, task, len(task.stream))
        run["curve"].insert(0, self.before["curve"][0])
        outcome = runs.outcome(run["curve"], self.task.new, streamed=False)
        return {**outcome, **run, "settings": {}, "validation_f1": None, "cost": None}

"""Each method, ours and the baselines, as something that learns one image at a time."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from orthokeep.core.memory.fitting import fitted
from orthokeep.core.memory.memory import Memory, retuned, states_of
from orthokeep.core.memory.settings import Settings, resolve
from orthokeep.study.comparison import catalogue
from orthokeep.study.comparison.replay_buffer import replay_buffer
from orthokeep.study.comparison.task import Task
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.learning.lesson import Lesson
from orthokeep.vision.learning.memory import (
    SAMPLES_IF_KEPT,
    image_loss,
    make_memory,
    memory_settings,
)
from orthokeep.vision.learning.stepped.online import Gradients, Projection, Stepper
from orthokeep.vision.learning.targets.new_classes import with_classes_of
from orthokeep.vision.learning.targets.pseudo_labels import unlabelled_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.models.pytorch.adapter import Adapter, learning_parameters
from orthokeep.vision.runtime import seeded

Knobs = dict[str, float]  # the settings that a method is tuned over
Step = Callable[[Sample], bool]  # false if the loss was not finite


@dataclass(frozen=True)
class Learner:
    current: Callable[[], Predictor]
    step: Step
    nbytes: int  # of what it keeps beside the weights
    lesson: Lesson | None = None  # if it learns as `learn` does

    @property
    def adapter(self) -> Predictor:
        return self.current()


class Method:
    """Plain SGD, and the base of the others. What a method prepares is made once, here."""

    start: Knobs = {"locating": 0.01, "naming": 0.01}  # noqa: RUF012  (where tuning begins)
    nbytes = 0

    def __init__(self, base: Model, stream: Sequence[Sample]) -> None:
        """Its learners get an output for each class in `stream`."""
        self.base, self.stream = base, stream

    def learner(self, knobs: Knobs) -> Learner:
        adapter = with_classes_of(Adapter.of(self.base.adapter), self.stream)
        return Learner(lambda: adapter, self.stepping(adapter, knobs), self.nbytes)

    def projection(self, adapter: Adapter) -> Projection:
        return lambda gradients: gradients

    def stepping(self, adapter: Adapter, knobs: Knobs) -> Step:
        stepper = Stepper(adapter, self.projection(adapter), _rates(knobs))
        return lambda sample: stepper.step(partial(image_loss, sample=sample))


def _rates(knobs: Knobs) -> tuple[float, float] | None:
    """For localisation and for classification. Their names are keys in results.json."""
    return (knobs["locating"], knobs["naming"]) if knobs else None


class Projected(Method):
    """OWM, in a `Lesson`: with no knobs as `learn` does it, and otherwise as the paper does."""

    def __init__(self, base: Model, stream: Sequence[Sample], *, tuned: bool) -> None:
        super().__init__(base, stream)
        self.start = Method.start | {"damping": 1.0} if tuned else {}
        self.nbytes = base.required_memory.nbytes

    def learner(self, knobs: Knobs) -> Learner:
        unlabelled = []  # the paper has no pseudo-labels
        if not knobs and self.base.adapter.traits.has_boxes:
            unlabelled = unlabelled_classes(self.base.classes, class_names(self.stream), "auto")
        lesson = Lesson(self.model(knobs), self.stream, unlabelled)
        return Learner(lesson.adapter, lesson.see, self.nbytes, lesson)

    def model(self, knobs: Knobs) -> Model:
        """The model with which `learn` does the same."""
        memory = self.base.required_memory
        memory = retuned(memory, damping=knobs["damping"]) if knobs else memory
        return Model(self.base.adapter, memory, _rates(knobs))


class Unprotected(Method):
    start = {}  # noqa: RUF012


class NewOutput(Method):
    """Only the class layers' rows for the new classes learn."""

    start = {"locating": 0.0, "naming": 0.01}  # noqa: RUF012

    def projection(self, adapter: Adapter) -> Projection:
        known, classes = len(self.base.classes), len(adapter.classes)
        own = {parameter for layer in adapter.class_layers() for parameter in layer.parameters()}
        names = [name for name, p in learning_parameters(adapter).items() if p in own]

        def only_new_rows(gradients: Gradients) -> Gradients:
            kept = {name: gradients[name].clone() for name in names if name in gradients}
            for gradient in kept.values():
                rows = len(gradient)  # each class for each anchor, or else other outputs last
                index = torch.arange(rows) % (rows if rows % classes else classes)
                gradient[(index < known) | (index >= classes)] = 0
            return kept

        return only_new_rows


class Ewc(Method):
    """A penalty ½λΣF(θ − θ*)², taken as a proximal step, which is stable at any strength.

    That step scales each θ − θ* by 1/(1 + ηλF), which is what a `fisher` memory does with α = 1/ηλ.
    """

    start = Method.start | {"strength": 0.01}

    def __init__(self, base: Model, stream: Sequence[Sample]) -> None:
        super().__init__(base, stream)
        self.fisher = base.required_memory
        diagonals = [state.tensors()["values"] for state in states_of(self.fisher).values()]
        self.mean_fisher = float(torch.cat(diagonals).mean())
        self.nbytes = 2 * self.fisher.nbytes  # F, and the old weights

    def stepping(self, adapter: Adapter, knobs: Knobs) -> Step:
        plain_step, parameters = super().stepping(adapter, knobs), learning_parameters(adapter)
        anchor = {name: p.detach().clone() for name, p in parameters.items()}
        alpha = self.mean_fisher / knobs["strength"]
        memory = fitted(retuned(self.fisher, alpha=alpha), adapter.model)

        def step(sample: Sample) -> bool:
            finite = plain_step(sample)
            with torch.no_grad():
                offsets = {name: p - anchor[name] for name, p in parameters.items()}
                for name, offset in memory.project(offsets).items():
                    parameters[name].copy_(anchor[name] + offset)
            return finite

        return step


class Replay(Method):
    """After each new image, a step on one of the old images that were kept."""

    def __init__(
        self, base: Model, stream: Sequence[Sample], kept: Sequence[Sample], nbytes: int = 0
    ) -> None:
        super().__init__(base, stream)
        self.kept, self.nbytes = kept, nbytes

    def stepping(self, adapter: Adapter, knobs: Knobs) -> Step:
        plain_step, choice = super().stepping(adapter, knobs), random.Random(0).choice
        return lambda sample: (
            plain_step(sample) and (not self.kept or plain_step(choice(self.kept)))
        )


def paper_memory(adapter: Predictor, old: Sequence[Sample], settings: Settings) -> Memory:
    """A memory of the loss's own gradients."""
    with seeded(0):
        return make_memory(adapter, old, settings, of_loss=True)


def make_method(name: str, base: Model, task: Task, budget: int, scratch: Path) -> Method:
    """`base` has the default memory. The paper's methods get no budget, as in the paper."""

    def remembering(settings: Settings) -> Model:
        return replace(base, memory=paper_memory(base.adapter, task.old, settings))

    match name:
        case "sgd":
            return Method(base, task.stream)
        case "unprotected":
            return Unprotected(base, task.stream)
        case "output":
            return NewOutput(base, task.stream)
        case "replay":
            kept, nbytes = replay_buffer(base.adapter, task.old, budget, scratch / "replay")
            return Replay(base, task.stream, kept, nbytes)
        case "ewc":
            return Ewc(
                remembering(resolve("fisher", alpha=1, samples=SAMPLES_IF_KEPT)), task.stream
            )
        case "auto":
            return Projected(base, task.stream, tuned=False)
    paper = name in catalogue.PAPER
    settings = resolve(name, samples=SAMPLES_IF_KEPT) if paper else memory_settings(name, budget)
    return Projected(remembering(settings), task.stream, tuned=True)

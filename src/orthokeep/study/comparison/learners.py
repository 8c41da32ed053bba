"""Each method as something that learns one image at a time."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from io import BytesIO
from pathlib import Path

import torch

from orthokeep.core.memory.memory import Memory, fitted, retuned, states_of, statistics_in
from orthokeep.core.memory.settings import Settings, resolve
from orthokeep.io.files import replacing
from orthokeep.study.comparison import catalogue
from orthokeep.study.comparison.inputs import Inputs
from orthokeep.study.comparison.task import Task
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.images import open_image
from orthokeep.vision.devices import seeded
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.inference.views import box_scale, scaled
from orthokeep.vision.lesson.lesson import Lesson, with_classes_of
from orthokeep.vision.lesson.memory import SAMPLES_IF_KEPT, loss_column, memorise, memory_settings
from orthokeep.vision.lesson.pseudo_labels import unlabelled_classes
from orthokeep.vision.lesson.steps import Gradients, Projection, Pupil, Rates, learning_parameters
from orthokeep.vision.model import Model

Knobs = dict[str, float]  # the settings that a method is tuned over

_JPEG_QUALITY = 85
_BYTES_A_BOX = 10  # four 16-bit corners and a class


@dataclass(frozen=True)
class Learner:
    current: Callable[[], Adapter]
    step: Callable[[Sample], bool]  # false if the loss was not finite
    nbytes: int  # of what it keeps beside the weights

    @property
    def detector(self) -> Adapter:
        return self.current()


class Method:
    """Plain SGD, and the base of the others. What a method prepares is made once, here."""

    start: Knobs = {"locating": 0.01, "naming": 0.01}  # noqa: RUF012  (where tuning begins)
    nbytes = 0

    def __init__(self, base: Model, task: Task, inputs: Inputs) -> None:
        self.base, self.task, self.inputs = base, task, inputs

    def learner(self, knobs: Knobs) -> Learner:
        detector = with_classes_of(self.base.detector, self.task.stream)
        return Learner(lambda: detector, self.stepper(detector, knobs), self.nbytes)

    def projection(self, detector: Adapter, knobs: Knobs) -> Projection:
        return lambda gradients: gradients

    def stepper(self, detector: Adapter, knobs: Knobs) -> Callable[[Sample], bool]:
        pupil = Pupil(detector, self.projection(detector, knobs), _rates(knobs))
        return lambda sample: pupil.step(partial(self.inputs.loss, sample=sample))


def _rates(knobs: Knobs) -> Rates | None:
    return Rates.model_validate(knobs) if knobs else None


class Projected(Method):
    """OWM: with no knobs as `learn` does it, and otherwise as the paper does."""

    def __init__(self, base: Model, task: Task, inputs: Inputs, *, tuned: bool) -> None:
        super().__init__(base, task, inputs)
        self.start = Method.start | {"damping": 1.0} if tuned else {}
        self.nbytes = base.memory.nbytes

    def learner(self, knobs: Knobs) -> Learner:
        if knobs or not statistics_in(self.base.memory):
            return super().learner(knobs)
        stream = self.task.stream
        unlabelled = unlabelled_classes(self.base.detector.classes, class_names(stream), "auto")
        lesson = Lesson(self.base, stream, unlabelled if self.task.has_boxes else [])
        return Learner(lesson.detector, lesson.see, self.nbytes)

    def model(self, knobs: Knobs) -> Model:
        """The model with which `learn` does the same."""
        memory = self.base.memory
        memory = retuned(memory, damping=knobs["damping"]) if knobs else memory
        return Model(self.base.detector, memory, _rates(knobs))

    def projection(self, detector: Adapter, knobs: Knobs) -> Projection:
        return fitted(self.model(knobs).memory, detector.model).project


class Unprotected(Method):
    start = {}  # noqa: RUF012


class NewOutput(Method):
    start = {"locating": 0.0, "naming": 0.01}  # noqa: RUF012

    def projection(self, detector: Adapter, knobs: Knobs) -> Projection:
        return partial(only_new_rows, detector=detector, known=len(self.base.detector.classes))


def only_new_rows(gradients: Gradients, detector: Adapter, known: int) -> Gradients:
    own = {parameter for layer in detector.class_layers() for parameter in layer.parameters()}
    kept = {n: gradients[n].clone() for n, p in learning_parameters(detector).items() if p in own}
    for gradient in kept.values():
        gradient[:known] = 0
    return kept


class Ewc(Method):
    """A penalty ½λΣF(θ − θ*)², taken as a proximal step, which is stable at any strength.

    That step scales each θ − θ* by 1/(1 + ηλF), which is what a `fisher` memory does with α = 1/ηλ.
    """

    start = Method.start | {"strength": 0.01}

    def __init__(self, base: Model, task: Task, inputs: Inputs) -> None:
        super().__init__(base, task, inputs)
        diagonals = [state.tensors()["values"] for state in states_of(base.memory).values()]
        self.mean_fisher = float(torch.cat(diagonals).mean())
        self.nbytes = 2 * base.memory.nbytes  # F, and the old weights

    def stepper(self, detector: Adapter, knobs: Knobs) -> Callable[[Sample], bool]:
        descend, parameters = super().stepper(detector, knobs), learning_parameters(detector)
        anchor = {name: p.detach().clone() for name, p in parameters.items()}
        alpha = self.mean_fisher / knobs["strength"]
        memory = fitted(retuned(self.base.memory, alpha=alpha), detector.model)

        def step(sample: Sample) -> bool:
            finite = descend(sample)
            with torch.no_grad():
                offsets = {name: p - anchor[name] for name, p in parameters.items()}
                for name, offset in memory.project(offsets).items():
                    parameters[name].copy_(anchor[name] + offset)
            return finite

        return step


class Replay(Method):
    """After each new image, a step on one of the old images that fit in the budget."""

    def __init__(self, base: Model, task: Task, inputs: Inputs, budget: int, folder: Path) -> None:
        super().__init__(base, task, inputs)
        self.kept: list[Sample] = []
        for sample in random.Random(0).sample(task.old, len(task.old)):
            size = base.header().image_size  # of a detector's longer side, a classifier's shorter
            size = size if task.has_boxes else size * max(sample.size) // min(sample.size)
            small, jpeg = open_image(sample.image).resize(scaled(sample.size, size)), BytesIO()
            small.save(jpeg, "JPEG", quality=_JPEG_QUALITY, optimize=True)
            if (nbytes := self.nbytes + jpeg.tell() + _BYTES_A_BOX * len(sample.boxes)) > budget:
                break
            self.nbytes, path = nbytes, folder / f"{len(self.kept)}.jpg"
            with replacing(path) as temporary:
                temporary.write_bytes(jpeg.getvalue())
            boxes = torch.tensor(sample.boxes).view(-1, 4) * box_scale(sample.size, size)
            self.kept.append(Sample(path, small.size, sample.names, (*map(tuple, boxes.tolist()),)))

    def stepper(self, detector: Adapter, knobs: Knobs) -> Callable[[Sample], bool]:
        descend, rng = super().stepper(detector, knobs), random.Random(0)
        return lambda sample: descend(sample) and (not self.kept or descend(rng.choice(self.kept)))


def paper_memory(detector: Adapter, old: Sequence[Sample], settings: Settings) -> Memory:
    """A memory of the loss's own gradients."""
    with seeded(0):
        return memorise(detector, old, settings, loss_column)


def make_method(
    name: str, base: Model, task: Task, inputs: Inputs, budget: int, scratch: Path
) -> Method:
    """`base` has the default memory. The paper's methods get no budget, as in the paper."""

    def remembering(settings: Settings) -> Model:
        return replace(base, memory=paper_memory(base.detector, task.old, settings))

    match name:
        case "sgd":
            return Method(base, task, inputs)
        case "unprotected":
            return Unprotected(base, task, inputs)
        case "output":
            return NewOutput(base, task, inputs)
        case "replay":
            return Replay(base, task, inputs, budget, scratch / "replay")
        case "ewc":
            return Ewc(
                remembering(resolve("fisher", alpha=1, samples=SAMPLES_IF_KEPT)), task, inputs
            )
        case "auto":
            return Projected(base, task, inputs, tuned=False)
    paper = name in catalogue.PAPER
    settings = resolve(name, samples=SAMPLES_IF_KEPT) if paper else memory_settings(name, budget)
    return Projected(remembering(settings), task, inputs, tuned=True)

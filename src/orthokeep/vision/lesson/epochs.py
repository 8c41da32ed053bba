"""The one loop of a lesson that sees its images several times, for a family with a `Schedule`.

What is frozen of each view is cached. The parts that learn take steps under `protect`, on a loss
that the family gives.

A review needs a model that has not seen some of the images. So the last fold waits until the steps
are more than half done, and the weights around that time serve for it.

Of the class layers, only the rows of labelled classes learn. The row of a class that is falsely
detected has nothing to hold it up, so it learns only until those detections are gone. A lesson
with no boxes ends there.
"""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from orthokeep.core.memory.memory import retuned, with_free
from orthokeep.core.protect import protect, unprotect
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.families.adapter import Adapter, learning_parameters
from orthokeep.vision.families.traits import Schedule
from orthokeep.vision.families.types import Example, Material
from orthokeep.vision.inference.detection import detect_in
from orthokeep.vision.inference.features import view_features
from orthokeep.vision.inference.views import View, view_of
from orthokeep.vision.lesson.folds import LAST
from orthokeep.vision.lesson.learners import Learner, NewImage
from orthokeep.vision.lesson.pseudo_labels import pseudo_labelled
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.detections import Detections
from orthokeep.vision.runtime.outputs import is_spare
from orthokeep.vision.runtime.scoring import IOU, overlaps
from orthokeep.vision.training.loop import descend
from orthokeep.vision.training.muon import MuonAndAdam

_AVERAGED, _HELD_OUT = 0.4, 0.55  # of the steps: the model for the review is the mean between these
_CHECKING_PERIOD, _CHECKED_IMAGES = 3, 10
_WELL_BELOW, _LEFT_OVER = 0.8, 0.1  # shares: of the threshold, and of the false detections
_GENTLE_DAMPING = 1.0
_MOST_NOTED = 1000  # views for which the adapter's notes are kept, to bound the RAM


class EpochLearner(Learner):
    def __init__(
        self,
        old: Model,
        new: Adapter,
        schedule: Schedule,
        unlabelled: Collection[str],
        old_images: Sequence[Sample],
        *,
        reviewed: bool,
    ) -> None:
        self.before, self.cross_validates = old.adapter.in_torch(), reviewed
        self.old, self.start, self.schedule, self.views = old, new, schedule, schedule.views
        outputs = enumerate(old.adapter.classes)
        self.unlabelled = [n for n, name in outputs if name in unlabelled or is_spare(name)]
        self.old_views = [view_of(new, sample) for sample in old_images]
        every = old.adapter.classes if schedule.old_batch else ()
        filled = pseudo_labelled(old.adapter, old_images, every)
        self.filled = dict(zip(old_images, filled, strict=True))  # each with its pseudo-labels
        self.images: list[tuple[Sequence[View], int]] = []  # the views of each, and its fold
        self.false: dict[View, Detections] = {}
        self.notes: dict[View, dict[str, Any]] = {}
        self.learned: Adapter | None = new
        self.trials: dict[int, Adapter] = {}

    def see(self, image: NewImage) -> bool:
        self.images.append((image.views, image.fold))
        self.filled[image.views[0].sample] = image.pseudo_labelled
        self.false |= {image.views[0]: image.false} if image.false else {}
        self.learned = None
        return True

    def result(self) -> Adapter:
        """After more images, it starts again from the old weights, with all of them."""
        self.learned = self.learned or self._fitted(self.start.copy())
        return self.learned

    def without_each_fold(self) -> Mapping[int, Adapter]:
        self.result()
        return self.trials

    def _steps(self) -> int:
        epoch = len(self.images) / self.schedule.batch
        return math.ceil(max(min(self.schedule.steps, self.schedule.epochs * epoch), epoch))

    def _fitted(self, adapter: Adapter) -> Adapter:
        schedule, steps, self.trials = self.schedule, self._steps(), {}
        material = self._material()
        if not (loss := adapter.start_lesson(self.before, material)):
            return adapter
        each = max(schedule.most_views // len(self.images), 1)
        early, held = (
            [view for views, fold in self.images if (fold == LAST) == late for view in views[:each]]
            for late in (False, True)
        )
        holds_out = bool(self.cross_validates and material.labelled and early and held)
        new, old = _shuffled(early if holds_out else early + held), _shuffled(self.old_views)

        def next_loss() -> Tensor:
            batch = [*map(self._example, islice(new, schedule.batch))]
            batch += [self._example(v, old_scene=True) for v in islice(old, schedule.old_batch)]
            return loss(batch)

        first, last = (math.ceil(share * steps) for share in (_AVERAGED, _HELD_OUT))
        wrong = {index for found in self.false.values() for index in found.classes.tolist()}
        rows = {*material.labelled, *wrong}
        with self._protected_optimizer(adapter) as optimizer, _only_rows(adapter, rows):
            for step in descend(next_loss, [optimizer], schedule.rate, steps, "Learning"):
                if holds_out and first <= step <= last:
                    self._average(adapter, 1 / (step - first + 1))
                if holds_out and step == last:
                    new = _shuffled(early + 2 * held)  # which catch up
                if wrong and step % _CHECKING_PERIOD == 0 and self._corrected(adapter):
                    if not material.labelled:
                        break
                    wrong.clear()
                    rows.intersection_update(material.labelled)
        return adapter

    def _corrected(self, adapter: Adapter) -> bool:
        """Whether nearly all the false detections have fallen well below the threshold."""
        left = []
        for view, false in islice(self.false.items(), _CHECKED_IMAGES):
            found = detect_in(adapter, view_features(self.before, [view]), view.sample.size)
            found = found.above(_WELL_BELOW * adapter.threshold)
            same = false.classes[:, None] == found.classes
            left += [*(same & (overlaps(false.boxes, found.boxes) >= IOU)).any(1)]
        return bool(sum(left) <= _LEFT_OVER * len(left))

    @contextmanager
    def _protected_optimizer(self, adapter: Adapter) -> Iterator[MuonAndAdam]:
        parameters, schedule = learning_parameters(adapter), self.schedule
        # The row of a new class has far to go, and an old one should move as little as it can.
        layers = adapter.class_layers() if adapter.classes != self.before.classes else []
        rows = [one for layer in layers for one in layer.parameters()]
        optimizer = MuonAndAdam(
            parameters.values(), rows, schedule.class_rate or schedule.rate, muon=schedule.muon
        )
        # What a family adds along with its new classes has no old behaviour to keep.
        added = parameters.keys() - dict(self.before.model.named_parameters()).keys()
        memory = with_free(self.old.required_memory, added)
        if not self.before.steps_can_harm():  # It then only keeps a new class out of old scenes.
            memory = retuned(memory, damping=_GENTLE_DAMPING)
        with warnings.catch_warnings():  # Nor has a layer that serves only added classes, at first.
            warnings.filterwarnings("ignore", ".*memory is empty")
            protect(optimizer, adapter.model, memory)
        try:
            yield optimizer
        finally:
            unprotect(optimizer)

    @torch.no_grad()
    def _average(self, adapter: Adapter, share: float) -> None:
        if LAST not in self.trials:
            self.trials[LAST] = self.start.copy()
            self.trials[LAST].assign(adapter.weights())
        for name, average in learning_parameters(self.trials[LAST]).items():
            average.lerp_(adapter.model.get_parameter(name), share)

    def _material(self) -> Material:
        plain = [views[0] for views, _ in self.images]
        return Material(
            [*map(self.start.classes.index, class_names(view.sample for view in plain))],
            self.unlabelled,
            map(self._example, plain),
            (self._example(view, old_scene=True) for view in self.old_views),
        )

    def _example(self, view: View, *, old_scene: bool = False) -> Example:
        room, sample = view in self.notes or len(self.notes) < _MOST_NOTED, view.sample
        names = (self.start.classes[0],) * len(sample.refuted)
        refuted = replace(sample, names=names, boxes=sample.refuted)
        labelled, filled, false = (
            replace(view, sample=one).objects(self.start)
            for one in (sample, self.filled[sample], refuted)
        )
        return Example(
            view_features(self.before, [view]),
            labelled,
            filled,
            false.boxes,
            range(len(self.before.classes)) if old_scene else self.unlabelled,
            self.notes.setdefault(view, {}) if room else {},
        )


@contextmanager
def _only_rows(adapter: Adapter, classes: Collection[int]) -> Iterator[None]:
    """The other rows of the class layers get no gradient. `classes` may change meanwhile."""

    def masked(rows: Tensor, gradient: Tensor) -> Tensor:
        own = rows[[*classes]].flatten().to(gradient.device)
        return torch.zeros_like(gradient).index_copy(0, own, gradient[own])

    with ExitStack() as hooks:
        for layer, rows in adapter.class_rows():
            for parameter in (one for one in layer.parameters() if one.requires_grad):
                hooks.enter_context(parameter.register_hook(partial(masked, rows)))
        yield


def _shuffled(views: Sequence[View]) -> Iterator[View]:
    """One pass after another, in an order that follows torch's seed."""
    while views:
        yield from (views[index] for index in torch.randperm(len(views)).tolist())

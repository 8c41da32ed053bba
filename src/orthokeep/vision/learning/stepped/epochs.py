"""The loop of a lesson that sees its images several times.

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
from collections.abc import Collection, Iterator, Sequence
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
from orthokeep.vision.data.boxes import IOU, Detections, overlaps
from orthokeep.vision.learning.folds import LAST
from orthokeep.vision.learning.learner import NewImage
from orthokeep.vision.learning.memory import steps_can_harm
from orthokeep.vision.learning.optimizers import MuonAndAdam, training_steps
from orthokeep.vision.learning.targets.pseudo_labels import pseudo_labelled
from orthokeep.vision.models.inference.detection import detect_in
from orthokeep.vision.models.inference.features import view_features
from orthokeep.vision.models.inference.views import View, view_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import is_spare
from orthokeep.vision.models.protocols import Steppable
from orthokeep.vision.models.pytorch.adapter import learning_parameters
from orthokeep.vision.models.pytorch.tensors import Example, LessonData, Targets
from orthokeep.vision.models.settings import Epochs

_AVERAGED, _HELD_OUT = 0.4, 0.55  # of the steps: the model for the review is the mean between these
_CHECKING_PERIOD, _CHECKED_IMAGES = 3, 10
_WELL_BELOW, _LEFT_OVER = 0.8, 0.1  # shares: of the threshold, and of the false detections
_GENTLE_DAMPING = 1.0
_MOST_NOTED = 1000  # views for which the adapter's notes are kept, to bound the RAM


class EpochLoop:
    def __init__(
        self,
        old: Model,
        new: Steppable,
        epochs: Epochs,
        unlabelled: Collection[str],
        old_images: Sequence[Sample],
    ) -> None:
        self.memory, self.before = old.required_memory, Steppable.of(old.adapter)
        self.start, self.epochs = new, epochs
        outputs = enumerate(old.adapter.classes)
        self.unlabelled = [n for n, name in outputs if name in unlabelled or is_spare(name)]
        self.old_views = [view_of(new, sample) for sample in old_images]
        every = old.adapter.classes if epochs.old_batch else ()
        filled = pseudo_labelled(old.adapter, old_images, every)
        self.filled = dict(zip(old_images, filled, strict=True))  # each with its pseudo-labels
        self.images: list[tuple[Sequence[View], int]] = []  # the views of each, and its fold
        self.false: dict[View, Detections] = {}
        self.notes: dict[View, dict[str, Any]] = {}

    def add(self, image: NewImage) -> None:
        self.images.append((image.views, image.fold))
        self.filled[image.views[0].sample] = image.pseudo_labelled
        self.false |= {image.views[0]: image.false} if image.false else {}

    def run(self, *, hold_out: bool) -> tuple[Steppable, Steppable | None]:
        """The taught model and, if asked, one that has not learned from the last fold."""
        adapter, trial, epochs, data = self.start.copy(), None, self.epochs, self._data()
        if not (loss := adapter.start_lesson(self.before, data)):
            return adapter, None
        steps, each = self._steps(), max(epochs.most_views // len(self.images), 1)
        early, held = (
            [view for views, fold in self.images if (fold == LAST) == late for view in views[:each]]
            for late in (False, True)
        )
        hold_out = bool(hold_out and data.labelled and early and held)
        new, old = _shuffled(early if hold_out else early + held), _shuffled(self.old_views)

        def next_loss() -> Tensor:
            batch = [*map(self._example, islice(new, epochs.batch))]
            batch += [self._example(v, old_scene=True) for v in islice(old, epochs.old_batch)]
            return loss(batch)

        first, last = (math.ceil(share * steps) for share in (_AVERAGED, _HELD_OUT))
        wrong = {index for found in self.false.values() for index in found.classes.tolist()}
        rows = {*data.labelled, *wrong}
        with self._protected_optimizer(adapter) as optimizer, _only_rows(adapter, rows):
            for step in training_steps(next_loss, [optimizer], epochs.rate, steps, "Learning"):
                if hold_out and first <= step <= last:
                    trial = self._averaged(trial, adapter, 1 / (step - first + 1))
                if hold_out and step == last:
                    new = _shuffled(early + 2 * held)  # which catch up
                if wrong and step % _CHECKING_PERIOD == 0 and self._corrected(adapter):
                    if not data.labelled:
                        break
                    wrong.clear()
                    rows.intersection_update(data.labelled)
        return adapter, trial

    def _steps(self) -> int:
        epoch = len(self.images) / self.epochs.batch
        return math.ceil(max(min(self.epochs.steps, self.epochs.passes * epoch), epoch))

    def _corrected(self, adapter: Steppable) -> bool:
        """Whether nearly all the false detections are well below the threshold."""
        left = []
        for view, false in islice(self.false.items(), _CHECKED_IMAGES):
            found = detect_in(adapter, view_features(self.before, [view]), view.sample.size)
            found = found.above(_WELL_BELOW * adapter.threshold)
            same = false.classes[:, None] == found.classes
            left += [*(same & (overlaps(false.boxes, found.boxes) >= IOU)).any(1)]
        return bool(sum(left) <= _LEFT_OVER * len(left))

    @contextmanager
    def _protected_optimizer(self, adapter: Steppable) -> Iterator[MuonAndAdam]:
        parameters, epochs = learning_parameters(adapter), self.epochs
        # The row of a new class has far to go, and an old one should move as little as it can.
        layers = adapter.class_layers() if adapter.classes != self.before.classes else []
        rows = [one for layer in layers for one in layer.parameters()]
        optimizer = MuonAndAdam(
            parameters.values(), rows, epochs.class_rate or epochs.rate, muon=epochs.muon
        )
        # What a family adds along with its new classes has no old behaviour to keep.
        added = parameters.keys() - dict(self.before.model.named_parameters()).keys()
        memory = with_free(self.memory, added)
        if not steps_can_harm(self.before):  # It then only keeps a new class out of old scenes.
            memory = retuned(memory, damping=_GENTLE_DAMPING)
        with warnings.catch_warnings():  # Nor has a layer that serves only added classes, at first.
            warnings.filterwarnings("ignore", ".*memory is empty")
            protect(optimizer, adapter.model, memory)
        try:
            yield optimizer
        finally:
            unprotect(optimizer)

    @torch.no_grad()
    def _averaged(self, trial: Steppable | None, adapter: Steppable, share: float) -> Steppable:
        if trial is None:
            trial = self.start.copy()
            trial.assign(adapter.weights())
        for name, average in learning_parameters(trial).items():
            average.lerp_(adapter.model.get_parameter(name), share)
        return trial

    def _data(self) -> LessonData:
        plain = [views[0] for views, _ in self.images]
        return LessonData(
            [*map(self.start.classes.index, class_names(view.sample for view in plain))],
            self.unlabelled,
            map(self._example, plain),
            (self._example(view, old_scene=True) for view in self.old_views),
        )

    def _example(self, view: View, *, old_scene: bool = False) -> Example:
        room, sample = view in self.notes or len(self.notes) < _MOST_NOTED, view.sample
        names = (self.start.classes[0],) * len(sample.refuted)
        refuted = replace(sample, names=names, boxes=sample.refuted)
        classes, device = self.start.classes, self.start.device
        labelled, filled, false = (
            Targets.of(replace(view, sample=one).labels(classes), device)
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
def _only_rows(adapter: Steppable, classes: Collection[int]) -> Iterator[None]:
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

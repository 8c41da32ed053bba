"""Learning the new images several times over, for a family that has a `Schedule`.

The frozen part of the network runs once for each view, and its features are cached. The rest takes
Adam's steps under `protect`, on a loss that the family gives.
"""

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam

from orthokeep.core.memory.memory import with_free
from orthokeep.core.protect import protect, unprotect
from orthokeep.vision.data import Sample
from orthokeep.vision.families.adapter import Adapter, learning_parameters
from orthokeep.vision.families.traits import Schedule
from orthokeep.vision.families.types import Example
from orthokeep.vision.inference.features import view_features
from orthokeep.vision.inference.views import View, view_of
from orthokeep.vision.lesson.learners import Learner, NewImage
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.outputs import is_spare
from orthokeep.vision.training.loop import descend

_TRIAL_SHARE = 0.4  # of the steps, for the model that is scored on held-out images
_MOST_NOTED = 1000  # views for which the adapter's notes are kept, to bound the RAM


class EpochLearner(Learner):
    def __init__(
        self,
        old: Model,
        new: Adapter,
        schedule: Schedule,
        unlabelled: Collection[str],
        old_images: Sequence[Sample],
    ) -> None:
        self.before = old.adapter.in_torch()
        self.old, self.start, self.schedule, self.views = old, new, schedule, schedule.views
        outputs = enumerate(old.adapter.classes)
        self.unlabelled = [n for n, name in outputs if name in unlabelled or is_spare(name)]
        self.old_views = [view_of(new, sample) for sample in old_images]
        self.images: list[Sequence[View]] = []  # the views of each
        self.notes: dict[View, dict[str, Any]] = {}
        self.learned: Adapter | None = new

    def see(self, image: NewImage) -> bool:
        self.images.append(image.views)
        self.learned = None
        return True

    def result(self) -> Adapter:
        """After more images, it starts again from the old weights, with all of them."""
        self.learned = self.learned or self._fitted(self.start.copy())
        return self.learned

    def trial(self) -> Adapter:
        return self._fitted(self.start.copy(), _TRIAL_SHARE, "Trying")

    def _fitted(self, adapter: Adapter, share: float = 1, title: str = "Learning") -> Adapter:
        schedule, parameters = self.schedule, learning_parameters(adapter)
        epoch = len(self.images) / schedule.batch
        steps = math.ceil(max(min(share * schedule.steps, schedule.epochs * epoch), epoch))
        each = max(schedule.most_views // len(self.images), 1)
        new = _shuffled([view for views in self.images for view in views[:each]])
        old = _shuffled(self.old_views)
        adapter.start_lesson(self.before)

        def next_loss() -> Tensor:
            batch = [self._example(view) for view in islice(new, schedule.batch)]
            batch += [self._example(v, old_scene=True) for v in islice(old, schedule.old_batch)]
            return adapter.epoch_loss(batch, self.before)

        # What a family adds along with its new classes has no old behaviour to keep.
        added = parameters.keys() - dict(self.before.model.named_parameters()).keys()
        memory = with_free(self.old.required_memory, added)
        optimizer = Adam(_groups(adapter, schedule), fused=True)
        with warnings.catch_warnings():  # Nor has a layer that serves only added classes, at first.
            warnings.filterwarnings("ignore", ".*memory is empty")
            protect(optimizer, adapter.model, memory)
        try:
            for _ in descend(next_loss, [optimizer], schedule.rate, steps, title):
                pass
        finally:
            unprotect(optimizer)
        return adapter

    def _example(self, view: View, *, old_scene: bool = False) -> Example:
        room = view in self.notes or len(self.notes) < _MOST_NOTED
        return Example(
            view_features(self.before, [view]),
            view.objects(self.start),
            range(len(self.before.classes)) if old_scene else self.unlabelled,
            old_scene,
            self.notes.setdefault(view, {}) if room else {},
        )


def _groups(adapter: Adapter, schedule: Schedule) -> list[dict[str, Any]]:
    rows = {parameter for layer in adapter.class_layers() for parameter in layer.parameters()}
    learning = learning_parameters(adapter).values()
    return [
        {"params": [one for one in learning if one not in rows]},
        {
            "params": [one for one in learning if one in rows],
            "peak": schedule.class_rate or schedule.rate,
        },
    ]


def _shuffled(views: Sequence[View]) -> Iterator[View]:
    """One pass after another, in an order that follows torch's seed."""
    while views:
        yield from (views[index] for index in torch.randperm(len(views)).tolist())

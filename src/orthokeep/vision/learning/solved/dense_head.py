"""Teaching the dense head, and scaling its scores to the model's threshold."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.learning.folds import FOLDS, SumsByFold
from orthokeep.vision.learning.solved.least_squares import NormalEquations, mean_scores, solved
from orthokeep.vision.models.cells import DenseHead
from orthokeep.vision.models.outputs import is_spare
from orthokeep.vision.models.protocols import DenseSolvable

_OF_THE_MEAN = 0.85  # of the held-out objects' scores, which takes its place for a class seen alone
_TRUST = 0.5  # the weight of the objectness in a class's confidence, beside the head's own score


class DenseHeadLesson:
    def __init__(self, adapter: DenseSolvable, classes: Sequence[int]) -> None:
        """For those of its `classes` that have a row in the dense head, and all their labels."""
        self.adapter, self.names = adapter, [adapter.classes[index] for index in classes]
        self.rows, inputs = (
            np.array(classes) - adapter.trained,
            adapter.dense_head().scores.shape[2],
        )
        self.equations = SumsByFold(
            partial(NormalEquations, classes, inputs, adapter.dense_settings)
        )
        self.objects = np.zeros((FOLDS, len(classes)))
        self.all_objects = 0  # of any class, with the pseudo-labels
        self._solutions: dict[int | None, tuple[Floats, Floats]] = {}

    @classmethod
    def of(cls, adapter: DenseSolvable, unlabelled: Collection[str]) -> "DenseHeadLesson | None":
        """None if no added class has labels."""
        added = [*enumerate(adapter.classes)][adapter.trained :]
        taught = [index for index, name in added if name not in unlabelled and not is_spare(name)]
        return cls(adapter, taught) if taught else None

    def count(self, fold: int, inputs: Any, labels: Detections, views: int) -> None:
        """Once for each of an image's `views`."""
        self.equations[fold].add(self.adapter.cells(inputs), labels, views)
        self._solutions.clear()

    def note(self, fold: int, sample: Sample) -> None:
        """Once for each image."""
        self.objects[fold] += [sample.names.count(name) for name in self.names]
        self.all_objects += len(sample.names)

    def can_do_without(self, fold: int) -> bool:
        return bool(self.objects[fold].sum() < self.objects.sum())

    def solve_into(self, adapter: DenseSolvable, without: int | None = None) -> None:
        """From all folds, or `without` one."""
        if not self.objects.any():
            return
        (scores, shifts), units = self._solution(without), adapter.threshold / self._likely_scores()
        objects = self.objects.sum(0) - (0 if without is None else self.objects[without])
        rows = DenseHead(
            scores * units[:, None, None], shifts, np.full(len(units), _TRUST), objects
        )
        adapter.set_dense_head(adapter.dense_head().blended(self.rows, rows))

    def _solution(self, without: int | None) -> tuple[Floats, Floats]:
        if without not in self._solutions:
            self._solutions[without] = solved(self.equations.each(without))
        return self._solutions[without]

    def _likely_scores(self) -> Floats:
        """From which each class is detected.

        Among other objects, a head learns to score those low, and the usual score serves. One that
        has seen its class alone fires on any object, so it must come near its held-out scores.
        """
        held_out = [
            (self._solution(fold)[0], own)
            for fold, own in enumerate(self.equations.all)
            if self.objects[fold].any() and self.can_do_without(fold)
        ]
        usual = self.adapter.dense_settings.usual_score
        own = (_OF_THE_MEAN * mean_scores(held_out, usual)).clip(min=usual)
        objects = self.objects.sum(0)
        alone = (1 - (self.all_objects - objects) / objects.clip(min=1)).clip(min=0)
        return usual * (own / usual) ** alone

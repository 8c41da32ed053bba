"""The learner that solves a model's linear heads."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np

from orthokeep.arrays import library_of
from orthokeep.core.memory.statistics import RunningStatistics, Statistics
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.learning import class_head
from orthokeep.vision.learning.folds import SumsByFold
from orthokeep.vision.learning.learner import Learner, NewImage
from orthokeep.vision.learning.solved.corrections import Corrections
from orthokeep.vision.learning.solved.dense_head import DenseHeadLesson
from orthokeep.vision.models.inference.features import mixed_precision_features, view_features
from orthokeep.vision.models.inference.views import Augmentation, View
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import DenseSolvable, Solvable, Steppable

_FIRST_VIEWS = 24  # of each of the first images, for a model with a dense head
_MANY_IMAGES = 60  # beside which those add nothing
_MANY_CLASSES = 200  # beside which fitting a row takes seconds, so only one fold is held out


class SolvedLearner(Learner):
    """The labelled objects join the class statistics, from which the class head is solved.

    A dense head is solved too, for the added classes that have labels. A basic detector on a frozen
    backbone has none, so its box head takes online steps instead.
    """

    def __init__(
        self,
        old: Model,
        new: Solvable,
        absent: Collection[str],
        unlabelled: Collection[str],
        images: int,
    ) -> None:
        """So many `images` are known to come."""
        assert old.statistics
        self.old, self.new, self.earlier = Solvable.of(old.adapter), new, old.statistics
        self.augmentation, self.dense = Augmentation(class_head.MOST_VIEWS), None
        self.box_step: Callable[[Any, Detections], bool] | None = None
        if isinstance(new, DenseSolvable):
            self.augmentation = Augmentation(
                class_head.MOST_VIEWS, _FIRST_VIEWS * (images < _MANY_IMAGES)
            )
            self.dense = DenseHeadLesson.of(new, {*absent, *unlabelled})
        elif new.traits.has_boxes:
            from orthokeep.vision.learning.stepped.online import box_steps  # which imports torch

            self.box_step = box_steps(Steppable.of(new), old.required_memory)
        self.corrections = (
            Corrections(self.old, self.earlier, absent) if new.traits.has_boxes else None
        )
        self.folds = SumsByFold(
            partial(RunningStatistics, len(new.classes), self.earlier.size, np.float32)
        )
        self._solved: Solvable | None = None

    def see(self, image: NewImage) -> bool:
        (first, *others), self._solved, count = image.views, None, len(image.views)
        plain, mistakes = image.plain or view_features(self.old, [first]), []
        if self.corrections and image.before is not None:
            mistakes = self.corrections.find(first, plain, image.before, image.false)
        for view, inputs in zip(image.views, chain([plain], self._varied(others)), strict=True):
            if not all(library_of(maps).isfinite(maps).all() for maps in inputs):
                return False
            labels = view.labels(self.new.classes)
            filled = replace(view, sample=image.pseudo_labelled).labels(self.new.classes)
            examples = self.new.examples(inputs, labels, filled)
            class_head.count(self.new, self.folds[image.fold], inputs, [examples], count)
            if self.dense:
                self.dense.count(image.fold, inputs, labels, count)
            if self.box_step and not self.box_step(inputs, filled):
                return False
            if self.corrections and mistakes:
                self.corrections.count(view, inputs, mistakes, count)
        if self.dense:
            self.dense.note(image.fold, image.pseudo_labelled)
        return True

    def _varied(self, views: Sequence[View]) -> Iterator[Any]:
        """These are distorted anyway, and a batch shares the backbone's fixed cost."""
        for start in range(0, len(views), size := self.old.batch_size):
            batch = mixed_precision_features(self.old, own := views[start : start + size])
            yield from ([maps[row : row + 1] for maps in batch] for row in range(len(own)))

    def result(self) -> Solvable:
        self._solved = self._solved or self._solve(*self._corrected())
        return self._solved

    def without_each_fold(self) -> Mapping[int, Solvable]:
        folds = [fold for fold, part in enumerate(self.folds.all) if part.counts.any()]
        if self.dense:
            folds = [fold for fold in folds if self.dense.can_do_without(fold)]
        slow = self.earlier.keeps_rows and len(self.new.classes) > _MANY_CLASSES
        return {
            fold: self._solve(self.new.copy(), self._running(without=fold), without=fold)
            for fold in (folds[:1] if slow else folds)
        }

    def statistics(self, *, last: bool = False) -> Statistics:
        if last:
            self.result()
            self.dense = None
        return self._corrected()[1].last_statistics(keeps_rows=self.earlier.keeps_rows)

    def _solve(
        self, adapter: Solvable, running: RunningStatistics, without: int | None = None
    ) -> Solvable:
        if self.dense:
            self.dense.solve_into(DenseSolvable.of(adapter), without)
        class_head.solve(adapter, running, self.old, self.earlier, trial=without is not None)
        return adapter

    def _corrected(self) -> tuple[Solvable, RunningStatistics]:
        adapter, running = self.new.copy(), self._running()
        if self.corrections:
            self.corrections.add_to(adapter, running)
        return adapter, running

    def _running(self, without: int | None = None) -> RunningStatistics:
        self.new.release()  # The algebra that follows is the peak of a lesson's RAM.
        earlier = RunningStatistics.resumed(self.earlier, len(self.new.classes))
        return reduce(RunningStatistics.take, self.folds.each(without), earlier)

"""The ways in which a lesson changes the weights. What the model can do decides which is taken."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from orthokeep.arrays import library_of
from orthokeep.core.memory.statistics import Statistics, Tally
from orthokeep.vision.data import Sample
from orthokeep.vision.families.base import BaseAdapter, Solvable, WithFinder
from orthokeep.vision.head import solving
from orthokeep.vision.inference.features import rough_features, view_features
from orthokeep.vision.inference.views import Augmentation, View
from orthokeep.vision.lesson.corrections import Corrections
from orthokeep.vision.lesson.finding import FinderLesson
from orthokeep.vision.lesson.folds import FOLDS, Folds
from orthokeep.vision.lesson.steps import FixedRateStepper, Stepper
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.detections import Detections
from orthokeep.vision.runtime.outputs import is_spare

_FIRST_VIEWS = 24  # of each of the first images, for a finder
_MANY_CLASSES = 200  # beside which fitting a row takes seconds, so only one fold is held out


class NewImage(NamedTuple):
    views: list[View]  # with its own labels; the first is the image as it is
    pseudo_labelled: Sample
    plain: Any | None  # the old model's features of the first view, if they are known
    fold: int
    before: Detections | None  # the old model's confident detections, if they are known
    false: Detections | None  # those of them that the labels rule out


class Learner(ABC):
    views: int  # of an image, at most
    cross_validates = False  # it can leave any fold out afterwards, at little cost

    def augmentation(self) -> Augmentation:
        return Augmentation(self.views)

    @abstractmethod
    def see(self, image: NewImage) -> bool:
        """False if the loss is not finite."""

    @abstractmethod
    def result(self) -> BaseAdapter:
        """As it stands now. It may change with the next image."""

    def statistics(self) -> Statistics | None:
        return None

    def finish(self) -> Statistics | None:
        """`statistics`, for the last time. It frees what only further images would need."""
        return self.statistics()

    def trial(self) -> BaseAdapter:
        """A copy that knows the images so far, to be scored on those that follow."""
        return self.result().copy()

    def without_each_fold(self) -> Mapping[int, BaseAdapter]:
        """If it `cross_validates`."""
        raise NotImplementedError


class SteppingLearner(Learner):
    """Every part that learns takes one projected step for each view."""

    def __init__(self, old: Model, new: BaseAdapter) -> None:
        project = new.projection(old.required_memory)
        self.stepper = (
            FixedRateStepper(new, project, old.rates) if old.rates else Stepper(new, project)
        )
        self.views = 1 if old.rates else new.traits.stepped_views

    def see(self, image: NewImage) -> bool:
        return all(self._step(replace(one, sample=image.pseudo_labelled)) for one in image.views)

    def result(self) -> BaseAdapter:
        return self.stepper.adapter

    def _step(self, view: View) -> bool:
        return self.stepper.step(
            lambda moving: moving.loss_terms(view_features(moving, [view]), view.objects(moving))
        )


class SolvingLearner(Learner):
    """Objects join the class statistics, from which the class head is solved.

    A detector's locator takes projected steps toward the labelled objects that it misses.
    """

    def __init__(
        self, old: Model, new: Solvable, earlier: Statistics, absent: Collection[str]
    ) -> None:
        before = old.adapter.solvable()
        assert before
        self.old, self.new, self.earlier = before, new, earlier
        self.corrections = Corrections(before, earlier, absent) if new.traits.has_boxes else None
        self.stepper = Stepper(new, new.projection(old.required_memory))
        self.parts = [Tally(len(new.classes), earlier.size, np.float32) for _ in range(FOLDS)]
        self.views, self.cross_validates = solving.MOST_VIEWS, not new.traits.has_boxes
        self.solved: Solvable | None = None

    def see(self, image: NewImage) -> bool:
        (first, *others), self.solved = image.views, None
        plain, corrections = image.plain or view_features(self.old, [first]), self.corrections
        mistakes = []
        if corrections and image.before:
            mistakes = corrections.find(first, plain, image.before, image.false)
        for view, inputs in zip(image.views, chain([plain], self._varied(others)), strict=True):
            if not self._count(image, view, inputs):
                return False
            if corrections and mistakes:
                corrections.count(view, inputs, mistakes, len(image.views))
        return True

    def _varied(self, views: Sequence[View]) -> Iterator[Any]:
        """These are distorted anyway, and a batch shares the backbone's fixed cost."""
        for start in range(0, len(views), size := self.old.traits.batch):
            batch = rough_features(self.old, own := views[start : start + size])
            yield from ([maps[row : row + 1] for maps in batch] for row in range(len(own)))

    def result(self) -> BaseAdapter:
        self.solved = self.solved or self._solve()
        return self.solved

    def statistics(self) -> Statistics:
        return self._corrected()[1].statistics(keeps_rows=self.earlier.keeps_rows)

    def finish(self) -> Statistics:
        self.result()
        self.parts = [reduce(Tally.take, self.parts)]
        return self.statistics()

    def without_each_fold(self) -> Mapping[int, Any]:
        folds = [fold for fold, part in enumerate(self.parts) if part.counts.any()]
        slow = self.earlier.keeps_rows and len(self.new.classes) > _MANY_CLASSES
        trials = {fold: self.new.copy() for fold in (folds[:1] if slow else folds)}
        for fold, trial in trials.items():
            solving.solve(trial, self._tally(without=fold), self.old, self.earlier, trial=True)
        return trials

    def _solve(self) -> Solvable:
        adapter, tally = self._corrected()
        solving.solve(adapter, tally, self.old, self.earlier)
        return adapter

    def _corrected(self) -> tuple[Solvable, Tally]:
        adapter, tally = self.new.copy(), self._tally()
        if self.corrections:
            self.corrections.add_to(adapter, tally)
        return adapter, tally

    def _tally(self, without: int | None = None) -> Tally:
        self.new.rest()  # The algebra that follows is the peak of a lesson's RAM.
        parts = (part for fold, part in enumerate(self.parts) if fold != without)
        return Tally.resumed(self.earlier, len(self.new.classes)).take(*parts)

    def _count(self, image: NewImage, view: View, inputs: Any) -> bool:
        if not all(library_of(maps).isfinite(maps).all() for maps in inputs):
            return False
        truth = replace(view, sample=image.pseudo_labelled).labels(self.new.classes)
        solving.count(self.new, self.parts[image.fold], inputs, [truth], len(image.views))
        labelled = view.labels(self.new.classes)
        return self.stepper.step(lambda moving: moving.correction_of(inputs, self.old, labelled))


class FindingLearner(SolvingLearner):
    """The finder is solved too, for the added classes that have labels."""

    new: WithFinder

    def __init__(
        self,
        old: Model,
        new: WithFinder,
        earlier: Statistics,
        absent: Collection[str],
        unlabelled: Collection[str],
        folds: Folds,
    ) -> None:
        super().__init__(old, new, earlier, absent)
        added = [*enumerate(new.classes)][new.trained :]
        taught = [index for index, name in added if name not in {*unlabelled, *absent}]
        taught = [index for index in taught if not is_spare(new.classes[index])]
        self.finding = FinderLesson(new, taught, folds) if taught else None
        self.cross_validates = bool(taught)
        self.trials: Mapping[int, WithFinder] = {}

    def augmentation(self) -> Augmentation:
        return Augmentation(self.views, _FIRST_VIEWS)

    def without_each_fold(self) -> Mapping[int, BaseAdapter]:
        self.result()
        return self.trials

    def finish(self) -> Statistics:
        self.result()
        self.finding = None
        return super().finish()

    def _solve(self) -> Solvable:
        adapter = super()._solve()
        if self.finding and self.finding.objects.any() and (finding := adapter.with_finder()):
            self.trials = super().without_each_fold()
            self.finding.solve_into(finding, self.trials)
        return adapter

    def _count(self, image: NewImage, view: View, inputs: Any) -> bool:
        if not super()._count(image, view, inputs):
            return False
        if self.finding:
            objects = view.labels(self.new.classes)
            self.finding.count(image.fold, self.new, inputs, objects, len(image.views))
            if view is image.views[0]:
                self.finding.note(image.fold, image.pseudo_labelled)
        return True

"""The ways in which a lesson changes the weights. What the model can do decides which is taken."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from orthokeep.core.memory.memory import fitted
from orthokeep.core.memory.statistics import Statistics, Tally
from orthokeep.vision.data import Sample
from orthokeep.vision.families.adapter import Adapter, Solvable, WithFinder
from orthokeep.vision.head import solving
from orthokeep.vision.inference.features import rough_features, view_features
from orthokeep.vision.inference.views import Augmentation, View
from orthokeep.vision.lesson.finding import FOLDS, FinderLesson
from orthokeep.vision.lesson.steps import FixedRateStepper, Stepper
from orthokeep.vision.models.model import Model

_FIRST_VIEWS = 24  # of each of the first images, for a finder


class NewImage(NamedTuple):
    views: list[View]  # with its own labels; the first is the image as it is
    pseudo_labelled: Sample
    plain: Any | None  # the old model's features of the first view, if they are known


class Learner(ABC):
    views: int  # of an image, at most

    def augmentation(self) -> Augmentation:
        return Augmentation(self.views)

    @abstractmethod
    def see(self, image: NewImage) -> bool:
        """False if the loss is not finite."""

    @abstractmethod
    def result(self) -> Adapter:
        """As it stands now. It may change with the next image."""

    def statistics(self) -> Statistics | None:
        return None


class SteppingLearner(Learner):
    """Every part that learns takes one projected step for each view."""

    def __init__(self, old: Model, new: Adapter) -> None:
        project = fitted(old.required_memory, new.model).project
        self.stepper = (
            FixedRateStepper(new, project, old.rates) if old.rates else Stepper(new, project)
        )
        self.views = 1 if old.rates else new.traits.stepped_views

    def see(self, image: NewImage) -> bool:
        return all(self._step(replace(one, sample=image.pseudo_labelled)) for one in image.views)

    def result(self) -> Adapter:
        return self.stepper.adapter

    def _step(self, view: View) -> bool:
        return self.stepper.step(
            lambda moving: moving.loss_terms(view_features(moving, [view]), view.objects(moving))
        )


class SolvingLearner(Learner):
    """Objects join the class statistics, from which the class head is solved.

    A detector's locator takes projected steps toward the objects that have a label of their own.
    """

    def __init__(self, old: Model, new: Solvable, earlier: Statistics, *, complete: bool) -> None:
        """If the labels are `complete`, any other detection is a false one."""
        before = old.adapter.solvable()
        assert before
        self.old, self.new, self.earlier, self.complete = before, new, earlier, complete
        self.stepper = Stepper(new, fitted(old.required_memory, new.model).project)
        self.tally = Tally.resumed(earlier, len(new.classes))
        self.views = solving.MOST_VIEWS

    def see(self, image: NewImage) -> bool:
        first, *others = image.views
        plain = image.plain or view_features(self.old, [first])
        # The other views are distorted anyway, and a batch shares the backbone's fixed cost.
        varied = rough_features(self.old, others) if others else []
        each = [plain, *zip(*(maps.split(1) for maps in varied), strict=True)]
        return all(self._count(image, *pair) for pair in zip(image.views, each, strict=True))

    def result(self) -> Adapter:
        solving.solve(self.new, self.tally, self.old, self.earlier)
        return self.new

    def statistics(self) -> Statistics:
        return self.tally.statistics(keeps_rows=self.earlier.keeps_rows)

    def _tallies(self) -> list[Tally]:
        """Those that count the present image."""
        return [self.tally]

    def _count(self, image: NewImage, view: View, inputs: Any) -> bool:
        if not all(maps.isfinite().all() for maps in inputs):
            return False
        truth = replace(view, sample=image.pseudo_labelled).objects(self.new)
        solving.count(self.new, self._tallies(), inputs, [truth], len(image.views))
        labelled = view.objects(self.new)
        return self.stepper.step(
            lambda moving: moving.correction_loss(inputs, self.old, labelled, self.complete)
        )


class FindingLearner(SolvingLearner):
    """The finder is solved too, for the added classes that have labels."""

    new: WithFinder

    def __init__(
        self, old: Model, new: WithFinder, earlier: Statistics, unlabelled: Collection[str]
    ) -> None:
        super().__init__(old, new, earlier, complete=not unlabelled)
        added = range(len(new.classes) - new.finder.count, len(new.classes))
        taught = [index for index in added if new.classes[index] not in unlabelled]
        self.finding = FinderLesson(new, taught) if taught else None
        self.parts = [Tally(len(new.classes), earlier.size) for _ in range(FOLDS if taught else 0)]
        self.images, self.solved_at = 0, 0

    def augmentation(self) -> Augmentation:
        return Augmentation(self.views, _FIRST_VIEWS)

    def see(self, image: NewImage) -> bool:
        self.images += 1
        return super().see(image)

    def result(self) -> Adapter:
        if self.solved_at != self.images:
            super().result()
            if self.finding:
                self.finding.solve_into(self.new, self._without)
            self.solved_at = self.images
        return self.new

    def _count(self, image: NewImage, view: View, inputs: Any) -> bool:
        if not super()._count(image, view, inputs):
            return False
        if self.finding:
            fold, views = self.images % FOLDS, len(image.views)
            self.finding.count(fold, self.new, inputs, view.objects(self.new), views)
            if view is image.views[0]:
                self.finding.keep(fold, image.pseudo_labelled, inputs)
        return True

    def _tallies(self) -> list[Tally]:
        return [self.tally, *self.parts[self.images % FOLDS :][:1]]

    def _without(self, fold: int) -> WithFinder:
        trial = self.new.copy()
        solving.solve(trial, self.tally.without(self.parts[fold]), self.old, self.earlier)
        return trial

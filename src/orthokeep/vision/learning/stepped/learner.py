"""The learner that takes projected gradient steps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from orthokeep.core.memory.fitting import fitted
from orthokeep.vision.data import Sample
from orthokeep.vision.learning.folds import LAST
from orthokeep.vision.learning.learner import Learner, NewImage
from orthokeep.vision.learning.memory import view_loss
from orthokeep.vision.learning.stepped.epochs import EpochLoop
from orthokeep.vision.learning.stepped.online import Stepper
from orthokeep.vision.models.inference.views import Augmentation
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Steppable


class SteppedLearner(Learner):
    """The model's schedule says when it steps: online, or in epochs once a result is wanted."""

    def __init__(
        self,
        old: Model,
        new: Steppable,
        unlabelled: Collection[str],
        old_photos: Sequence[Sample],
        *,
        reviewed: bool,
    ) -> None:
        schedule, self._reviewed = old.schedule, reviewed
        self.augmentation = Augmentation(schedule.views)
        self._steps: EpochLoop | Stepper = (
            EpochLoop(old, new, schedule.epochs, unlabelled, old_photos)
            if schedule.epochs
            else Stepper(new, fitted(old.required_memory, new.model).project, schedule.rates)
        )
        self._learned: Steppable | None = new
        self._trial: Steppable | None = None  # which has not seen the last fold
        self._seen = self._seen_by_trial = 0

    def see(self, image: NewImage) -> bool:
        if isinstance(self._steps, EpochLoop):
            self._steps.add(image)
            self._learned = None
            return True
        if self._reviewed and image.fold == LAST and self._seen and not self._trial:
            self._trial, self._seen_by_trial = self.result().copy(), self._seen
        self._seen += 1
        self.held_out_is_typical = 2 * self._seen_by_trial >= self._seen
        views = (replace(view, sample=image.pseudo_labelled) for view in image.views)
        return all(self._steps.step(partial(view_loss, view=view)) for view in views)

    def result(self) -> Steppable:
        """After more images, epochs start again from the old weights, with all of them."""
        if self._learned is None:
            assert isinstance(self._steps, EpochLoop)
            self._learned, self._trial = self._steps.run(hold_out=self._reviewed)
        return self._learned

    def without_each_fold(self) -> Mapping[int, Steppable]:
        self.result()
        return {LAST: self._trial} if self._trial else {}

"""The one lesson, which every way of teaching a model goes through."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace

from orthokeep.core.memory.budget import SECTION_HEADER_BYTES
from orthokeep.core.memory.memory import Memory, header_bytes, header_of, states_of
from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.learning.folds import Folds, KeptImage
from orthokeep.vision.learning.learner import Learner, NewImage
from orthokeep.vision.learning.memory import ready_for_a_lesson, remembering_too
from orthokeep.vision.learning.solved.learner import SolvedLearner
from orthokeep.vision.learning.targets.new_classes import freed, with_classes_of
from orthokeep.vision.learning.targets.pseudo_labels import (
    false_detections,
    pseudo_labelled,
    with_detections,
)
from orthokeep.vision.models.inference.detection import detect_in
from orthokeep.vision.models.inference.features import FeatureCache, cached, view_features
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import (
    Editable,
    Predictor,
    Solvable,
    Steppable,
)
from orthokeep.vision.runtime import inference

_CACHE_BYTES = 10**9  # of features, in a lesson that sees its images several times


class Lesson:
    """A copy of a model, which learns images as they are shown to it.

    Attributes:
        old: The model as it was, with the memory that protects it.
        absent: The known classes that the images do not show.
        complete: Those whose detections are false where they have no label.
        labelled: The images so far.
        seen: The same, with their pseudo-labels.
    """

    def __init__(
        self,
        model: Model,
        images: Sequence[Sample],
        unlabelled: Collection[str],
        old_photos: Sequence[Sample] = (),
        *,
        reviewed: bool = False,
        named: Collection[str] = (),
    ) -> None:
        """The copy gets an output for each class that `images` name.

        Args:
            unlabelled: The known classes that may be in the images without a label.
            old_photos: Unlabelled images of the old scene.
            reviewed: Whether to keep what a review needs, which takes some time.
            named: All the classes that have labels, if `images` are only the first.
        """
        model = freed(model, class_names(images))  # A removed class may come back.
        self._cache = (
            FeatureCache(_CACHE_BYTES, "float16") if model.schedule.epochs else nullcontext()
        )
        self.unlabelled, self.folds, self._reviewed = unlabelled, Folds(images), reviewed
        self.absent = {*model.classes}.difference(unlabelled, named or class_names(images))
        self.complete, self.old_photos = self.absent if unlabelled else {*model.classes}, old_photos
        self.labelled: list[Sample] = []
        self.seen: list[Sample] = []
        with self._cache:
            new = with_classes_of(model.editable, images)
            self.old = ready_for_a_lesson(model, images, unlabelled, old_photos)
        self._learner = self._choose_learner(new, len(images))

    def _choose_learner(self, new: Editable, images: int) -> Learner:
        """A model with class statistics is solved. Any other takes steps."""
        old, unlabelled = self.old, self.unlabelled
        if old.statistics:
            return SolvedLearner(old, Solvable.of(new), self.absent, unlabelled, images)
        from orthokeep.vision.learning.stepped.learner import SteppedLearner  # which imports torch

        return SteppedLearner(
            old, Steppable.of(new), unlabelled, self.old_photos, reviewed=self._reviewed
        )

    def in_order(self, images: Sequence[Sample]) -> Sequence[Sample]:
        """Sums are kept by fold. Online steps can be scored only on the images they see last."""
        if self.old.statistics:
            return self.folds.one_after_another(images)
        online = not self.old.schedule.epochs
        return self.folds.with_the_last_fold_last(images) if online and self._reviewed else images

    def see(self, sample: Sample) -> bool:
        """False if the loss is not finite."""
        old, solved, fold = self.old.adapter, bool(self.old.statistics), self.folds.of(sample)
        views = [one.without_crowds() for one in self._learner.augmentation.views(old, sample)]
        plain, found, false, filled = None, None, None, sample
        with self._cache:
            if self.unlabelled or self._reviewed or solved:
                with inference():
                    plain = view_features(old, views[:1])
                found = old.confident(detect_in(old, plain, sample.size))
                filled = with_detections(sample, found, old.classes, self.unlabelled)
                false = false_detections(sample, found, old.classes, self.complete)
                if self._reviewed and self.folds.has_room(fold):
                    features = cached(plain, "float16") if solved else ()
                    self.folds.keep(fold, KeptImage(filled, sample, found), features)
            self.labelled.append(sample)
            self.seen.append(filled)
            return self._learner.see(NewImage(views, filled, plain, fold, found, false))

    def see_or_refuse(self, sample: Sample) -> None:
        if not self.see(sample):
            raise InputError(f"{sample.image}: the loss is not finite")

    def adapter(self) -> Editable:
        """As it stands now. It may change with the next image."""
        with self._cache:
            return self._learner.result()

    def held_out(self) -> list[tuple[KeptImage, Detections]]:
        """Images, and what a model finds in them that had not learned from them."""
        return [
            pair
            for fold, trial in self._learner.without_each_fold().items()
            for pair in self._detected(trial, self.folds.kept[fold])
        ]

    def learned(self) -> list[tuple[KeptImage, Detections]]:
        """Images, and what the model finds in them now."""
        return self._detected(self.adapter(), [one for fold in self.folds.kept for one in fold])

    def held_out_is_typical(self) -> bool:
        """Whether the models of `held_out` have learned from at least half of the images."""
        return self._learner.held_out_is_typical

    def _detected(
        self, adapter: Predictor, images: Sequence[KeptImage]
    ) -> list[tuple[KeptImage, Detections]]:
        with self._cache:
            return [(one, one.detected_by(adapter)) for one in track(images, "Reviewing")]

    def model(self, earlier: Sequence[Sample] = ()) -> Model:
        """With a memory that protects what it has seen too, and `earlier` images of the task.

        It ends the lesson.
        """
        model, statistics = (
            replace(self.old, adapter=self.adapter()),
            self._learner.statistics(last=True),
        )
        with self._cache:
            samples = [*pseudo_labelled(model.adapter, earlier, self.unlabelled), *self.seen]
            return remembering_too(model, samples, statistics)

    def interim_model(self) -> Model:
        """The same, with only the class statistics brought up to date, which is quick."""
        memory, earlier = self.old.required_memory, self.old.statistics
        statistics = self._learner.statistics()
        if statistics and earlier and (budget := header_of(memory).settings.budget):
            spare = budget - memory.nbytes - header_bytes(memory) - SECTION_HEADER_BYTES
            statistics = statistics.within(earlier.nbytes + max(spare, 0)) or statistics
        memory = Memory(header_of(memory), states_of(memory), statistics)
        return replace(self.old, adapter=self.adapter(), memory=memory)


def teach(
    model: Model,
    images: Sequence[Sample],
    unlabelled: Collection[str],
    old_photos: Sequence[Sample] = (),
    *,
    reviewed: bool = False,
) -> Lesson:
    """A lesson that has seen all of its images."""
    lesson = Lesson(model, images, unlabelled, old_photos, reviewed=reviewed)
    title = "Reading" if model.schedule.epochs else "Learning"
    for sample in track(lesson.in_order(images), title):
        lesson.see_or_refuse(sample)
    return lesson

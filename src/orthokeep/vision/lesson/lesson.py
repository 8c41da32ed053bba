"""The one lesson, which every way of teaching a model goes through."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch

from orthokeep.core.memory.memory import Memory, header_bytes, header_of, states_of
from orthokeep.core.remember import SECTION_HEADER_BYTES
from orthokeep.errors import InputError, listing, warn
from orthokeep.progress import track
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.inference.detection import detect_in
from orthokeep.vision.inference.features import FeatureCache, view_features
from orthokeep.vision.lesson.epochs import EpochLearner
from orthokeep.vision.lesson.learners import (
    FindingLearner,
    Learner,
    NewImage,
    SolvingLearner,
    SteppingLearner,
)
from orthokeep.vision.lesson.new_classes import with_classes_of
from orthokeep.vision.lesson.old_images import ready_for_a_lesson, remembering_too
from orthokeep.vision.lesson.pseudo_labels import pseudo_labelled, with_detections
from orthokeep.vision.models.model import Model

_CACHE_BYTES = 10**9  # of features, in a lesson that sees its images several times


class Lesson:
    """A copy of a model, which learns images as they are shown to it.

    Attributes:
        old: The model as it was, with the memory that protects it.
        seen: The images so far, with their pseudo-labels.
    """

    def __init__(
        self,
        model: Model,
        images: Sequence[Sample],
        unlabelled: Collection[str],
        old_photos: Sequence[Sample] = (),
    ) -> None:
        """The copy gets an output for each class that `images` name.

        Args:
            unlabelled: The known classes that may be in the images without a label.
            old_photos: Unlabelled images of the old scene.
        """
        if fixed := [name for name in class_names(images) if name in model.adapter.fixed_classes()]:
            warn(
                f"the scores of {listing(fixed)} stay as they are in this kind of model, so those "
                "labels teach it nothing; only added classes learn"
            )
        repeats = model.adapter.traits.schedule is not None
        self._cache = FeatureCache(_CACHE_BYTES, torch.float16) if repeats else nullcontext()
        self.unlabelled = unlabelled
        self.seen: list[Sample] = []
        with self._cache:
            new = with_classes_of(model.adapter, images)
            self.old = ready_for_a_lesson(model, images, unlabelled, old_photos)
        self._learner = self._choose_learner(new, old_photos)
        self._augmentation = self._learner.augmentation()

    def _choose_learner(self, new: Adapter, old_photos: Sequence[Sample]) -> Learner:
        old = self.old
        if not old.rates and old.statistics and (solvable := new.solvable()):
            if finding := solvable.with_finder():
                return FindingLearner(old, finding, old.statistics, self.unlabelled)
            return SolvingLearner(old, solvable, old.statistics, complete=not self.unlabelled)
        if not old.rates and (schedule := new.traits.schedule):
            return EpochLearner(old, new, schedule, self.unlabelled, old_photos)
        return SteppingLearner(old, new)

    def see(self, sample: Sample) -> bool:
        """False if the loss is not finite."""
        old, plain = self.old.adapter, None
        views = self._augmentation.views(old, sample)
        with self._cache:
            if self.unlabelled:
                with torch.no_grad():
                    plain = view_features(old, views[:1])
                found = detect_in(old, plain, sample.size).above(old.threshold)
                sample = with_detections(sample, found, old.classes, self.unlabelled)
            self.seen.append(sample)
            return self._learner.see(NewImage(views, sample, plain))

    def see_or_refuse(self, sample: Sample) -> None:
        if not self.see(sample):
            raise InputError(f"{sample.image}: the loss is not finite")

    def adapter(self) -> Adapter:
        """As it stands now. It may change with the next image."""
        with self._cache:
            return self._learner.result()

    def model(self, earlier: Sequence[Sample] = ()) -> Model:
        """With a memory that protects what it has seen too, and `earlier` images of the task."""
        model = replace(self.old, adapter=self.adapter())
        with self._cache:
            samples = [*pseudo_labelled(model.adapter, earlier, self.unlabelled), *self.seen]
            return remembering_too(model, samples, self._learner.statistics())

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
) -> Lesson:
    """A lesson that has seen all of its images."""
    lesson = Lesson(model, images, unlabelled, old_photos)
    for sample in track(images, "Reading" if model.adapter.traits.schedule else "Learning"):
        lesson.see_or_refuse(sample)
    return lesson

"""A lesson that goes on over many saves, as images arrive in a watched folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from orthokeep.errors import InputError, warn
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.lesson.lesson import Lesson
from orthokeep.vision.lesson.new_classes import new_classes
from orthokeep.vision.lesson.pseudo_labels import unlabelled_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.watch_record import WatchRecord

TASK = 150  # images that enter the memory together, since it gives each task the same weight


class OngoingLesson:
    """One `Lesson` lasts until a task is full, or until the classes or their labels change.

    Attributes:
        model: As it should be saved now.
        refused: The digests of images that could not be learned.
    """

    def __init__(
        self, model: Model, first_classes: list[str], labels: str, old_photos: Sequence[Sample]
    ) -> None:
        """`first_classes` are those from before the watching, which `labels` speaks of."""
        self.model, self.first_classes, self.labels = model, first_classes, labels
        self.old_photos = old_photos
        self.refused: set[int] = set()
        self._lesson: Lesson | None = None

    @property
    def record(self) -> WatchRecord:
        assert self.model.watched
        return self.model.watched

    def learned(self, batch: list[int], present: Mapping[int, Sample]) -> bool:
        """False if an image was refused, and then none of the batch is learned.

        `present` has every labelled image in the folder, by its digest.
        """
        known = self.model.classes
        for key in batch:
            try:
                known += new_classes(known, class_names([present[key]]), present[key].image)
            except InputError as error:
                return self._refuse(key, error)
        lesson = self._lesson_for([present[key] for key in batch], class_names(present.values()))
        for key in batch:
            try:
                lesson.see_or_refuse(present[key])
            except InputError as error:
                self._lesson = None
                return self._refuse(key, error)
        record = replace(self.record, images=(*self.record.images, *batch))
        model = lesson.interim_model()
        if len(record.images) - record.remembered >= TASK:
            earlier = record.images[record.remembered : len(record.images) - len(lesson.seen)]
            try:
                model = lesson.model([present[key] for key in earlier if key in present])
            except InputError as error:
                warn(f"the last images are learned, but the memory does not protect them: {error}")
            record, self._lesson = replace(record, remembered=len(record.images)), None
        self.model = replace(model, adapter=model.adapter.copy(), watched=record)
        return True

    def _lesson_for(self, batch: Sequence[Sample], named: list[str]) -> Lesson:
        # A class that the folder brought and still names counts as new, as it would for `learn`.
        known = (self._lesson.old if self._lesson else self.model).classes
        old = [name for name in known if name in self.first_classes or name not in named]
        unlabelled = unlabelled_classes(old, named, self.labels, all_in=False)
        unlabelled = unlabelled if self.model.adapter.traits.has_boxes else []
        more = set(class_names(batch)).difference(self.model.classes)
        if more or not self._lesson or self._lesson.unlabelled != unlabelled:
            self._lesson = Lesson(self.model, batch, unlabelled, self.old_photos)
        return self._lesson

    def _refuse(self, key: int, error: InputError) -> bool:
        warn(f"skipped until a restart: {error}")
        self.refused.add(key)
        return False

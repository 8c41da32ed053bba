"""A lesson that goes on over many saves, as images arrive in a watched folder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from orthokeep.errors import InputError, warn
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.learning.lesson import Lesson
from orthokeep.vision.learning.targets.new_classes import new_classes
from orthokeep.vision.learning.targets.pseudo_labels import unlabelled_classes
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.saving.watch_record import WatchRecord

TASK = 150  # images that enter the memory together, since it gives each task the same weight


class OngoingLesson:
    """One `Lesson` lasts until a task is full, or until the classes or their labels change.

    Attributes:
        model: As it was last saved.
        parent: As it was when the present lesson began.
        refused: The digests of images that could not be learned.
    """

    def __init__(
        self, model: Model, first_classes: list[str], labels: str, old_photos: Sequence[Sample]
    ) -> None:
        """`first_classes` are those from before the watching, which `labels` speaks of."""
        self.model = self.parent = model
        self.first_classes, self.labels, self.old_photos = first_classes, labels, old_photos
        self.refused: set[int] = set()
        self._lesson: Lesson | None = None

    @property
    def record(self) -> WatchRecord:
        assert self.model.watched
        return self.model.watched

    def due(self, present: Mapping[int, Sample], labels: Mapping[int, int]) -> list[int]:
        """The images that it has not learned, or with other `labels`. Those with boxes come first.

        If the present lesson has learned wrong labels, it is taken back, and its images are due.
        """
        learned = self.record.images.items() - self._before.images.items()
        if all(key in present for key, _ in learned) and any(labels[k] != v for k, v in learned):
            self.model, self._lesson = replace(self.parent, watched=self._before), None
        due = (k for k in present if not self.record.has(k, labels[k]) and k not in self.refused)
        return sorted(due, key=lambda key: not present[key].names)

    @property
    def _before(self) -> WatchRecord:
        assert self.parent.watched
        return self.parent.watched

    def shown(self, batch: list[int], present: Mapping[int, Sample]) -> Lesson | None:
        """The lesson, having seen the batch. None if an image was refused, and then none counts.

        `present` has every labelled image in the folder, by its digest.
        """
        known = self.model.classes
        for key in batch:
            try:
                known += new_classes(known, class_names([present[key]]), present[key].image)
            except InputError as error:
                self._refuse(key, error)
                return None
        keys = {present[key]: key for key in batch}
        lesson = self._lesson_for([*keys], class_names(present.values()))
        for sample in lesson.in_order([*keys]):
            try:
                lesson.see_or_refuse(sample)
            except InputError as error:
                self._lesson = None
                self._refuse(keys[sample], error)
                return None
        return lesson

    def result(self, batch: Mapping[int, int], present: Mapping[int, Sample]) -> Model:
        """After `shown`, with the batch in its record, and if a task is full, in its memory.

        `batch` has the digest of each image's labels.
        """
        lesson, record = self._lesson, self.record.with_images(batch)
        assert lesson
        if len(record.images) - record.remembered < TASK:
            model = lesson.interim_model()
        else:
            earlier = [*record.images][record.remembered : len(record.images) - len(lesson.seen)]
            if gone := sum(key not in present for key in earlier):
                warn(f"images that are gone are learned, but not in the layers' memory: {gone}")
            model = lesson.model([present[key] for key in earlier if key in present])
            record, self._lesson = replace(record, remembered=len(record.images)), None
        return replace(model, adapter=model.adapter.copy(), watched=record)

    def start_afresh(self) -> None:
        """The next batch begins a new lesson, from the model as it was last saved."""
        self._lesson = None

    def _lesson_for(self, batch: Sequence[Sample], named: list[str]) -> Lesson:
        if self._lesson and not all(sample.image.is_file() for sample in self._lesson.seen):
            self._lesson = None
        # A class that the folder brought and still names counts as new, as it would for `learn`.
        known = (self._lesson.old if self._lesson else self.model).classes
        old = [name for name in known if name in self.first_classes or name not in named]
        unlabelled = unlabelled_classes(old, named, self.labels)
        unlabelled = unlabelled if self.model.adapter.traits.has_boxes else []
        more = set(class_names(batch)).difference(self.model.classes)
        if more or not self._lesson or self._lesson.unlabelled != unlabelled:
            self.parent = self.model
            self._lesson = Lesson(
                self.model, batch, unlabelled, self.old_photos, reviewed=True, named=named
            )
        return self._lesson

    def _refuse(self, key: int, error: InputError) -> None:
        warn(f"skipped until a restart: {error}")
        self.refused.add(key)

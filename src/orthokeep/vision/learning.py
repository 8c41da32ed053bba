"""Learning from a stream of images, each of which is seen once."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from orthokeep.errors import InputError
from orthokeep.memory.memory import fitted, header_of, statistics_in
from orthokeep.memory.statistics import Statistics, Tally
from orthokeep.progress import track
from orthokeep.vision import naming
from orthokeep.vision.correcting import correcting_loss
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.detector import Detections, Detector
from orthokeep.vision.features import view_features
from orthokeep.vision.inference import detect_in, detect_sample
from orthokeep.vision.labels import filled
from orthokeep.vision.losses import image_loss
from orthokeep.vision.memorising import loss_column, memorise, output_column
from orthokeep.vision.model import Model
from orthokeep.vision.steps import Pupil
from orthokeep.vision.views import view_of

_VIEWS = 4  # of an image, until there are enough images, and enough objects of its classes
_ENOUGH = 150


def with_classes_of(detector: Detector, samples: Sequence[Sample]) -> Detector:
    """A copy that has an output for every class in `samples`."""
    detector = detector.copy()
    detector.add_classes([name for name in class_names(samples) if name not in detector.classes])
    return detector


class Lesson:
    """A copy of a model's detector, learning the images of `stream` as they are shown to it.

    The locator takes projected steps. If the memory has class statistics, the objects are added to
    them and the classifier is solved. Otherwise the classifier takes projected steps too.
    """

    def __init__(self, model: Model, stream: Sequence[Sample], unlabelled: Collection[str]) -> None:
        self.old, self.unlabelled = model, unlabelled
        self._detector = with_classes_of(model.detector, stream)
        self._pupil = Pupil(
            self._detector, fitted(model.memory, self._detector).project, model.rates
        )
        statistics = None if model.rates else statistics_in(model.memory)
        self._tally = statistics and Tally.resumed(statistics, len(self._detector.classes))
        self._objects = Counter[str]()
        self.seen: list[Sample] = []  # with what was filled in

    def see(self, sample: Sample) -> bool:
        """False if the loss is not finite."""
        if self._tally:
            return self._see_views(sample, self._tally)
        if self.unlabelled:
            found = detect_sample(self.old.detector, sample)
            sample = self._filled(sample, found)
        self.seen.append(sample)
        return self._pupil.step(partial(image_loss, sample=sample))

    def detector(self) -> Detector:
        """As it stands now. It changes with the next image."""
        if self._tally:
            self._tally.solve_into(self._detector.classifier)
        return self._detector

    def model(self) -> Model:
        """The detector, with a memory that protects what it has seen too."""
        statistics = self._tally.statistics() if self._tally else None
        return folded(replace(self.old, detector=self.detector()), self.seen, statistics)

    def _see_views(self, sample: Sample, tally: Tally) -> bool:
        detector = self._detector
        scarce = min([len(self.seen), *(self._objects[name] for name in sample.names)]) < _ENOUGH
        self._objects.update(sample.names)
        views = [view_of(detector, sample, number) for number in range(_VIEWS if scarce else 1)]
        features = view_features(detector, views)
        if not all(maps.isfinite().all() for maps in features):
            return False
        each = list(zip(*(maps.split(1) for maps in features), strict=True))
        if self.unlabelled:
            sample = self._filled(sample, detect_in(self.old.detector, each[0], sample.size))
        self.seen.append(sample)
        truth = [replace(view, sample=sample).objects(detector) for view in views]
        naming.count(tally, features, truth, len(views))
        loss = partial(correcting_loss, old=self.old.detector, complete=not self.unlabelled)
        return all(
            self._pupil.step(partial(loss, features=own, boxes=view.objects(detector).boxes))
            for own, view in zip(each, views, strict=True)
        )

    def _filled(self, sample: Sample, found: Detections) -> Sample:
        teacher = self.old.detector
        return filled(sample, found.above(teacher.threshold), teacher.classes, self.unlabelled)


def folded(model: Model, stream: Sequence[Sample], statistics: Statistics | None = None) -> Model:
    """The model with these images in its memory too."""
    column, settings = (
        loss_column if model.rates else output_column,
        header_of(model.memory).settings,
    )
    memory = memorise(model.detector, stream, settings, column, model.memory, statistics)
    return replace(model, memory=memory)


def taught(model: Model, stream: Sequence[Sample], unlabelled: Collection[str]) -> Lesson:
    lesson = Lesson(model, stream, unlabelled)
    for sample in track(stream, "Learning"):
        if not lesson.see(sample):
            raise InputError(f"{sample.image}: the loss is not finite")
    return lesson

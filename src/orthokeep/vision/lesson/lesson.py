"""Learning from a stream of images, each of which is seen once."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from orthokeep.core.memory.memory import (
    Memory,
    fitted,
    header_bytes,
    header_of,
    states_of,
    statistics_in,
)
from orthokeep.core.memory.statistics import Statistics, Tally
from orthokeep.core.remember import SECTION_HEADER_BYTES
from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.families.adapter import Adapter, Solvable
from orthokeep.vision.head import class_head
from orthokeep.vision.inference.detection import detect_in
from orthokeep.vision.inference.features import rough_features, view_features
from orthokeep.vision.inference.views import View, view_of
from orthokeep.vision.lesson.memory import loss_column, memorise, output_column
from orthokeep.vision.lesson.pseudo_labels import filled
from orthokeep.vision.lesson.steps import Pupil
from orthokeep.vision.model import Model

Family = TypeVar("Family", bound=Adapter)


def with_classes_of(detector: Family, samples: Sequence[Sample]) -> Family:
    """A copy that has an output for every class in `samples`."""
    detector = detector.copy()
    detector.add_classes([name for name in class_names(samples) if name not in detector.classes])
    return detector


class Lesson:
    """A copy of a model, learning the images of `stream` as they are shown to it.

    If the memory has class statistics, the objects are added to them and the layer that names
    objects is solved. Everything else that learns takes projected steps.
    """

    def __init__(self, model: Model, stream: Sequence[Sample], unlabelled: Collection[str]) -> None:
        self.old, self.unlabelled = model, unlabelled
        self._detector = detector = with_classes_of(model.detector, stream)
        self._pupil = Pupil(detector, fitted(model.memory, detector.model).project, model.rates)
        self._earlier = None if model.rates else statistics_in(model.memory)
        self._tally = self._earlier and Tally.resumed(self._earlier, len(detector.classes))
        self._scarce = class_head.Scarcity()
        self.seen: list[Sample] = []  # with what was filled in

    def see(self, sample: Sample) -> bool:
        """False if the loss is not finite."""
        detector, old = self._detector, self.old.detector
        most = (
            class_head.MOST_VIEWS
            if self._tally
            else 1
            if self.old.rates
            else detector._stepped_views
        )
        views = [view_of(detector, sample, n) for n in range(most if self._scarce(sample) else 1)]
        shared = view_features(old, views[:1]) if self.unlabelled or self._tally else None
        if self.unlabelled:
            found = detect_in(old, shared, sample.size).above(old.threshold)
            sample = filled(sample, found, old.classes, self.unlabelled)
        self.seen.append(sample)
        if not self._tally:
            return all(self._step(replace(view, sample=sample)) for view in views)
        assert isinstance(old, Solvable)
        # The other views are distorted anyway, and a batch shares the backbone's fixed cost.
        varied = rough_features(old, views[1:]) if views[1:] else []
        inputs = [shared, *zip(*(maps.split(1) for maps in varied), strict=True)]
        return all(self._count(*pair, len(views)) for pair in zip(views, inputs, strict=True))

    def detector(self) -> Adapter:
        """As it stands now. It changes with the next image."""
        if self._tally and self._earlier:
            assert isinstance(self._detector, Solvable)
            assert isinstance(self.old.detector, Solvable)
            class_head.solve(self._detector, self._tally, self.old.detector, self._earlier)
        return self._detector

    def model(self, earlier: Sequence[Sample] = ()) -> Model:
        """The detector, with a memory that protects what it has seen too, and `earlier` images."""
        model = replace(self.old, detector=self.detector())
        return folded(model, [*earlier, *self.seen], self._statistics())

    def unfolded(self) -> Model:
        """The same, with only the class statistics brought up to date, which is quick."""
        memory, statistics = self.old.memory, self._statistics()
        if statistics and self._earlier and (budget := header_of(memory).settings.budget):
            spare = budget - memory.nbytes - header_bytes(memory) - SECTION_HEADER_BYTES
            statistics = statistics.within(self._earlier.nbytes + max(spare, 0)) or statistics
        memory = Memory(header_of(memory), states_of(memory), statistics)
        return replace(self.old, detector=self.detector(), memory=memory)

    def _statistics(self) -> Statistics | None:
        keeps_rows = bool(self._earlier and self._earlier.keeps_rows)
        return self._tally.statistics(keeps_rows=keeps_rows) if self._tally else None

    def _step(self, view: View) -> bool:
        return self._pupil.step(
            lambda scout: scout._terms(view_features(scout, [view]), view.objects(scout))
        )

    def _count(self, view: View, inputs: Any, views: int) -> bool:
        """Count its objects, and take a step toward those that have a label of their own."""
        detector, old, complete = self._detector, self.old.detector, not self.unlabelled
        assert self._tally
        assert isinstance(detector, Solvable)
        if not all(maps.isfinite().all() for maps in inputs):
            return False
        truth = replace(view, sample=self.seen[-1]).objects(detector)
        class_head.count(detector, self._tally, inputs, [truth], views)
        boxes = view.objects(detector).boxes
        return self._pupil.step(lambda scout: scout._correction(inputs, old, boxes, complete))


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

"""A camera's object detector."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import torch

from orthokeep.errors import InputError
from orthokeep.twin.messages import Band
from orthokeep.vision.counting.belt import BeltCounter
from orthokeep.vision.counting.counter import Counter
from orthokeep.vision.counting.tracks import objects_in
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.images import decoded_image, image_size, open_image
from orthokeep.vision.data.pictures import Picture, Still
from orthokeep.vision.data.totals import Group, Total
from orthokeep.vision.learning.lesson import teach
from orthokeep.vision.learning.targets.new_classes import new_classes
from orthokeep.vision.learning.targets.totals import assigned, check_learns_from_totals
from orthokeep.vision.models.model import Model
from orthokeep.vision.review.guard import Guard, Limits
from orthokeep.vision.review.review import review
from orthokeep.vision.runtime import seeded

_PICTURE = (720, 720)


class WeighedFrames(NamedTuple):
    """Frames of a stretch of belt, and the kilograms of some materials that it carried."""

    frames: Sequence[Path]
    masses: Mapping[str, Band]


class Learned(NamedTuple):
    detector: "BeltDetector"
    classes: list[str]  # the new ones
    objects: int  # of those classes, that it learned from
    frames: int
    pictures: list[bytes]  # one frame's detections before and after, as JPEG


class BeltDetector:
    """Finds the objects on a belt, and learns new ones."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    def load(cls, path: Path, *, learns: bool) -> "BeltDetector":
        model = Model.load(path, with_memory=learns)
        if learns:
            check_learns_from_totals(model)
        if not model.adapter.traits.has_boxes:
            raise InputError("is a classifier, and the camera needs a detector")
        return cls(model)

    def save(self, path: Path) -> None:
        self.model.save(path)

    @property
    def classes(self) -> Sequence[str]:
        return self.model.classes

    def check_spelling(self, materials: Sequence[str], source: str) -> None:
        new_classes(materials, self.classes, source)

    def counter(self) -> Counter:
        return Counter(self.model)

    @staticmethod
    def found_by(counter: Counter) -> list[str]:
        """The classes of the objects in its last frame."""
        assert isinstance(counter.tracker, BeltCounter)
        return counter.tracker.found

    @staticmethod
    def picture(frame: bytes) -> Picture:
        return Still(decoded_image(frame))

    def names(self, frame: Path) -> list[str]:
        """Of the objects in it."""
        return objects_in(self.model(frame), (1, 1)).names

    def learn(self, stretches: Sequence[WeighedFrames]) -> Learned:
        """A copy that also knows the weighed materials for which this one has no class.

        Raises:
            ForgettingError: If that would cost a known class too much.
        """
        groups = [
            Group(
                [*map(_unlabelled, frames)],
                {name: Total(*mass) for name, mass in masses.items()},
                counted=False,
            )
            for frames, masses in stretches
        ]
        with seeded(0), torch.enable_grad():
            samples = assigned(self.model, groups)
            new = [name for name in class_names(samples) if name not in self.classes]
            lesson = teach(self.model, samples, self.classes, reviewed=True)
            reviewed = review(lesson, new, Guard(Limits(), self.model.adapter), by_totals=True)
            reviewed.raise_if_refused("Check the hand samples, or teach it with `orthokeep learn`")
            after = BeltDetector(lesson.model())
        objects = [sum(name in new for name in sample.names) for sample in samples]
        shown = samples[objects.index(max(objects))]
        pictures = [self._picture(shown), after._picture(shown)]
        return Learned(after, new, sum(objects), len(samples), pictures)

    def _picture(self, sample: Sample) -> bytes:
        from orthokeep.vision.data.drawing import annotated  # matplotlib is slow to import

        image = annotated(open_image(sample.image), self.model(sample.image))
        image.thumbnail(_PICTURE)
        image.save(jpeg := BytesIO(), "JPEG", quality=82)
        return jpeg.getvalue()


def _unlabelled(frame: Path) -> Sample:
    return Sample(frame, image_size(frame), (), ())

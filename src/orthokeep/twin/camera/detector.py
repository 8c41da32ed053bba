"""A camera's object detector. This is the only file of the twin that uses `vision`."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import torch

from orthokeep.errors import InputError
from orthokeep.twin.messages import Band
from orthokeep.vision.counting.mass_flow import Detected, Material, mass_flow
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.images import image_size, open_image
from orthokeep.vision.data.totals import Group, Total
from orthokeep.vision.learning.lesson import teach
from orthokeep.vision.learning.targets.new_classes import new_classes
from orthokeep.vision.learning.targets.totals import assigned, required_statistics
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
    """Finds and counts the objects in frames that each show one second of belt."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @classmethod
    def load(cls, path: Path, *, learns: bool) -> "BeltDetector":
        model = Model.load(path)
        if learns:
            required_statistics(model)
        if not model.adapter.traits.has_boxes:
            raise InputError("is a classifier, and the camera needs a detector")
        return cls(model)

    def save(self, path: Path) -> None:
        self.model.save(path)

    @property
    def classes(self) -> Sequence[str]:
        return self.model.classes

    def classes_beyond(self, materials: Sequence[str], source: str) -> list[str]:
        """Its classes that are not among `materials`. One that is misspelt is an `InputError`."""
        return new_classes(materials, self.classes, source)

    def detect(self, frame: Path) -> Detected:
        found = self.model(frame)
        return list(zip(found.names, map(tuple, found.boxes.tolist()), strict=True))

    def count(self, frames: Sequence[Detected], like: Path) -> list[dict[str, float]]:
        """The objects of each class in consecutive frames, which are as wide as the frame `like`.

        An object that the edge between two frames cuts counts once.
        """
        ones = dict.fromkeys(self.classes, Material(1))
        known = ([one for one in own if one[0] in ones] for own in frames)
        flows = mass_flow(known, image_size(like)[0], ones)
        return [{name: flow.rate for name, flow in second.items()} for second in flows]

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

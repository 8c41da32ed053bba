"""Choosing the images to learn, and finding what their labels leave out."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.sample import spelling
from orthokeep.vision.data.totals import read_totals
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.classifier.classifier import Classifier
from orthokeep.vision.kinds import data_for
from orthokeep.vision.lesson.pseudo_labels import unlabelled_classes
from orthokeep.vision.lesson.totals import assigned
from orthokeep.vision.model import Model


@dataclass(frozen=True)
class Stream:
    samples: list[Sample]
    new: list[str]  # classes
    unlabelled: list[str]  # known classes that the model's own detections fill in
    has_boxes: bool

    @classmethod
    def read(
        cls,
        model: Adapter,
        data: StrPath,
        *,
        containing: str | None = None,
        limit: int | None = None,
        labels: str = "auto",
        seed: int = 0,
    ) -> "Stream":
        dataset = data_for(model, data)
        samples = dataset.training()
        if containing is not None:
            dataset.require([containing], samples)
        elif labels == "auto":
            dataset.require_boxes(samples, model.classes)
        samples = choose_stream(samples, containing, limit, seed)
        named = class_names(samples)
        unlabelled = unlabelled_classes(model.classes, named, labels)
        new = new_classes(model.classes, named, data)
        return cls(samples, new, unlabelled if dataset.has_boxes else [], dataset.has_boxes)

    @classmethod
    def of_totals(cls, model: Model, folder: StrPath, totals: StrPath) -> "Stream":
        groups, known = read_totals(Path(totals), Path(folder)), model.detector.classes
        new_classes(known, sorted({name for group in groups for name in group.totals}), totals)
        try:
            samples = assigned(model, groups)
        except InputError as error:
            raise InputError(f"{totals}: {error}") from error
        new = [name for name in class_names(samples) if name not in known]
        return cls(samples, new, known, has_boxes=not isinstance(model.detector, Classifier))


def new_classes(known: Sequence[str], named: Sequence[str], source: object) -> list[str]:
    """A name that differs from another only in case is refused, as a likely slip."""
    new = [name for name in named if name not in known]
    spellings = {spelling(name): name for name in known}
    for name in new:
        if other := spellings.get(spelling(name)):
            raise InputError(f"{source}: has the class {name!r} and the model {other!r}; rename it")
    return new


def choose_stream(
    samples: Sequence[Sample], containing: str | None, limit: int | None, seed: int
) -> list[Sample]:
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    stream = [sample for sample in samples if containing is None or containing in sample.names]
    random.Random(seed).shuffle(stream)
    return stream[:limit]

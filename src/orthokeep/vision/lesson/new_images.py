"""Choosing the images to learn, and finding what their labels leave out."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath
from orthokeep.vision.data import DataSet, Sample, class_names
from orthokeep.vision.data.totals import read_totals
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.lesson.new_classes import new_classes
from orthokeep.vision.lesson.pseudo_labels import unlabelled_classes
from orthokeep.vision.lesson.totals import assigned
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.outputs import reported


@dataclass(frozen=True)
class NewImages:
    samples: list[Sample]
    new: list[str]  # classes
    unlabelled: list[str]  # known classes that the model's own detections fill in
    root: Path  # the folder that holds the images

    @classmethod
    def read(
        cls,
        model: BaseAdapter,
        data: StrPath,
        *,
        containing: str | None = None,
        limit: int | None = None,
        labels: str = "auto",
        seed: int = 0,
    ) -> "NewImages":
        dataset = DataSet(data).requiring(boxes=model.traits.has_boxes, classes=model.classes)
        samples, known = dataset.training(), reported(model.classes)
        if containing is not None:
            dataset.require([containing], samples)
        elif labels == "auto":
            dataset.require_boxes(samples, known)
        samples = choose_stream(samples, containing, limit, seed)
        named = class_names(samples)
        unlabelled = unlabelled_classes(known, named, labels)
        new = new_classes(known, named, data)
        return cls(samples, new, unlabelled if dataset.has_boxes else [], dataset.root)

    @classmethod
    def of_totals(cls, model: Model, folder: StrPath, totals: StrPath) -> "NewImages":
        groups, known = read_totals(Path(totals), Path(folder)), model.classes
        new_classes(known, sorted({name for group in groups for name in group.totals}), totals)
        try:
            samples = assigned(model, groups)
        except InputError as error:
            raise InputError(f"{totals}: {error}") from error
        new = [name for name in class_names(samples) if name not in model.adapter.classes]
        return cls(samples, new, known, Path(folder))


def choose_stream(
    samples: Sequence[Sample], containing: str | None, limit: int | None, seed: int
) -> list[Sample]:
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    stream = [sample for sample in samples if containing is None or containing in sample.names]
    random.Random(seed).shuffle(stream)
    return stream[:limit]

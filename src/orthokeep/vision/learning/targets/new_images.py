"""Choosing the images to learn, and finding what their labels leave out."""

import random
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath
from orthokeep.vision.data import DataSet, NoLabelsError, Sample, class_names, photos_in
from orthokeep.vision.data.totals import read_totals
from orthokeep.vision.learning.targets.new_classes import new_classes
from orthokeep.vision.learning.targets.pseudo_labels import unlabelled_classes
from orthokeep.vision.learning.targets.totals import assigned
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.protocols import Predictor


@dataclass(frozen=True)
class NewImages:
    samples: list[Sample]
    new: list[str]  # classes
    unlabelled: list[str]  # known classes that the model's own detections fill in
    root: Path  # the folder that holds the images
    absent: Collection[str] = ()  # known classes, as the user has named them
    by_totals: bool = False  # the labels are the model's own detections, named to fit totals

    @classmethod
    def read(
        cls,
        model: Predictor,
        data: StrPath,
        *,
        containing: str | None = None,
        limit: int | None = None,
        labels: str = "auto",
        absent: Collection[str] = (),
        seed: int = 0,
    ) -> "NewImages":
        known = reported(model.classes)
        _check_absent(model, absent)
        if not (dataset := _with_labels(data) if absent else DataSet(data)):
            samples, root = photos_in(data), Path(data)
        else:
            dataset.requiring(boxes=model.traits.has_boxes, classes=model.classes)
            with warnings.catch_warnings():
                if absent:  # Empty label files are then to be expected.
                    warnings.filterwarnings("ignore", ".*images have no box")
                samples, root = dataset.training(), dataset.root
            if containing is None and labels == "auto":
                dataset.require_boxes(samples, known)
        if containing is not None and containing not in (names := class_names(samples)):
            raise InputError(
                f"{root}: has no class {containing!r}; it has {listing(names) or 'none'}"
            )
        samples = choose_stream(samples, containing, limit, seed)
        named = class_names(samples)
        if both := set(named).intersection(absent):
            raise InputError(f"{data}: has boxes of {min(both)!r}, which is said to be absent")
        unlabelled = unlabelled_classes(known, named, labels, absent)
        new = new_classes(known, named, data)
        return cls(samples, new, unlabelled if model.traits.has_boxes else [], root, absent)

    def require_something_to_learn(self, model: Predictor, data: StrPath) -> None:
        """A box, a detection that is said to be false, or one of a class that is absent."""
        if any(one.names or one.refuted for one in self.samples):
            return
        if not (absent := [name for name in model.real_classes() if name not in self.unlabelled]):
            raise InputError(
                f"{data}: has no box, so there is nothing to learn. To stop false detections, name "
                "the classes that these photos do not show with --absent, or give --labels all"
            )
        found = (model.confident(detect_sample(model, one)).classes for one in self.samples)
        if not any(model.classes[index] in absent for own in found for index in own):
            raise InputError(
                f"{data}: the model finds no {listing(absent)} in these photos, so there is "
                "nothing to learn; give photos in which it is wrong"
            )

    @classmethod
    def of_totals(cls, model: Model, folder: StrPath, totals: StrPath) -> "NewImages":
        groups, known = read_totals(Path(totals), Path(folder)), model.classes
        new_classes(known, sorted({name for group in groups for name in group.totals}), totals)
        try:
            samples = assigned(model, groups)
        except InputError as error:
            raise InputError(f"{totals}: {error}") from error
        new = [name for name in class_names(samples) if name not in model.adapter.classes]
        return cls(samples, new, known, Path(folder), by_totals=True)


def _check_absent(model: Predictor, absent: Collection[str]) -> None:
    if absent and not model.traits.has_boxes:
        raise InputError("--absent is for a detector; put a classifier's photos in their classes")
    if unknown := set(absent).difference(known := model.real_classes()):
        raise InputError(f"the model has no class {min(unknown)!r}, only {listing(known)}")


def _with_labels(data: StrPath) -> DataSet | None:
    """None for mere photos. Label files that cannot be used are still a fault."""
    try:
        dataset = DataSet(data)
    except NoLabelsError as error:
        if error.has_label_files:
            raise
        return None
    return dataset if dataset.has_boxes and dataset.has_label_files() else None


def choose_stream(
    samples: Sequence[Sample], containing: str | None, limit: int | None, seed: int
) -> list[Sample]:
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    stream = [sample for sample in samples if containing is None or containing in sample.names]
    random.Random(seed).shuffle(stream)
    return stream[:limit]

"""Precision, recall, F1 and the confusion matrix at IoU 0.5, COCO's mAP, and errors by kind."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from orthokeep.arrays import Floats
from orthokeep.progress import track
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.data.boxes import IOU, Detections, overlaps
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.outputs import class_ids, reported
from orthokeep.vision.models.protocols import Predictor

Thresholds = float | Mapping[str, float]  # one for all classes, or one for each

RECALLS = np.linspace(0, 1, 101)
MISSED, WRONG_NAME, LOOSE_BOX, DUPLICATE, BACKGROUND = ERRORS = (
    "missed",
    "wrong name",
    "loose box",
    "duplicate",
    "background",
)

_TOUCHING_IOU = 0.1  # from which a box is loose, and not on the background
_MAP_IOUS = np.linspace(0.5, 0.95, 10)
_MAP_DETECTIONS = 100  # for each image and class, as COCO counts them
_WRONG, _IN_A_CROWD = -1, -2  # in place of the object that a detection matches


class ClassScores(TypedDict):
    precision: float
    recall: float
    f1: float


class Confusion(TypedDict):
    labels: list[str]
    counts: list[list[int]]


class Scores(TypedDict):
    f1: float
    map50: float
    classes: dict[str, ClassScores]
    confusion: Confusion


class Evaluation(Scores):
    """Its means are over the labelled classes that the model has."""

    unknown_classes: list[str]  # the other labelled ones
    map: float  # COCO's: the mean over IoUs from 0.5 to 0.95
    map75: float


class Judged(NamedTuple):
    """One image's detections above the threshold, and its objects."""

    boxes: Floats
    names: list[str]
    scores: Floats
    errors: list[str | None]  # for each detection
    found: list[bool]  # for each object
    missed: list[bool]  # the same. One with a wrong name or a loose box is neither.

    def error_counts(self) -> Counter[str]:
        return Counter(filter(None, self.errors)) + Counter({MISSED: sum(self.missed)})


@dataclass(frozen=True)
class _Image:
    """One image's objects, and its detections from the surest down."""

    truth: NDArray[np.int64]
    boxes: Floats
    classes: NDArray[np.int64]
    scores: Floats
    overlap: NDArray[np.float64]  # (detections, objects)
    crowded: NDArray[np.float64]  # the share of each detection that lies in a crowd of its class

    def matched(self, least: float) -> NDArray[np.int64]:
        """For each detection, the object of its own class. In a crowd it is neither way."""
        match = _match(self.overlap * (self.classes[:, None] == self.truth), least)
        return np.where((match < 0) & (self.crowded >= least), _IN_A_CROWD, match)

    @cached_property
    def match(self) -> NDArray[np.int64]:
        return self.matched(IOU)

    @cached_property
    def counts_for_map(self) -> NDArray[np.bool_]:
        earlier = np.tril(self.classes[:, None] == self.classes, -1).sum(1)
        return earlier < _MAP_DETECTIONS


def _match(overlap: NDArray[np.float64], least: float = IOU) -> NDArray[np.int64]:
    """Let each detection in turn take the free object that it overlaps most."""
    overlap, match = overlap.copy(), np.full(len(overlap), _WRONG)
    for detection in np.flatnonzero((overlap >= least).any(1)):
        if overlap[detection].max() >= least:
            match[detection] = overlap[detection].argmax()
            overlap[:, match[detection]] = 0
    return match


class Scorer:
    """Detections matched to the truth once, to be scored at any threshold."""

    def __init__(
        self,
        classes: Sequence[str],
        samples: Sequence[Sample],
        found: Sequence[Detections],
    ) -> None:
        """For each sample, `found` has indices into `classes`, the highest score first."""
        self.samples, self.present, known = samples, class_names(samples), reported(classes)
        self.labels = [*known, *sorted(set(self.present).difference(known))]
        self.shared = [name for name in self.present if name in known]
        self._index = {name: index for index, name in reversed([*enumerate(self.labels)])}
        ids = class_ids(classes)
        self.images = [self._image(*pair, ids) for pair in zip(samples, found, strict=True)]
        truth = np.concatenate([image.truth for image in self.images])
        self._real = np.bincount(truth, minlength=len(self.labels))
        self._classes = np.concatenate([image.classes for image in self.images])
        self._scores = np.concatenate([image.scores for image in self.images])
        self._matches = np.concatenate([image.match for image in self.images])

    def _image(self, sample: Sample, found: Detections, ids: NDArray[np.int64]) -> _Image:
        boxes, scores = found.boxes, found.scores
        classes, crowded = ids[found.classes], np.zeros(len(found))
        for name, crowd in sample.crowds:
            share = overlaps(boxes, crowd, of_first=True)[:, 0]
            crowded = np.maximum(crowded, share * (classes == self._index.get(name)))
        truth = np.array([self._index[name] for name in sample.names], dtype=np.int64)
        return _Image(truth, boxes, classes, scores, overlaps(boxes, sample.boxes), crowded)

    def scores(self, thresholds: Thresholds) -> Scores:
        counts, least = np.zeros((len(self.labels) + 1,) * 2, dtype=int), self._least(thresholds)
        for image in self.images:
            for truth, said in _pairs(image, least):
                counts[truth, said] += 1
        classes = self.class_scores(thresholds)
        nothing = f"({BACKGROUND})" if BACKGROUND in self.labels else BACKGROUND
        return {
            "f1": fmean(classes[name]["f1"] for name in self.present),
            "map50": self.mean_average_precision(),
            "classes": classes,
            "confusion": {"labels": [*self.labels, nothing], "counts": counts.tolist()},
        }

    def evaluation(self, thresholds: Thresholds) -> Evaluation:
        scores, curves = self.scores(thresholds), map(self.precision_curves, _MAP_IOUS)
        each = [fmean([own[name].mean() for name in self.shared] or [0]) for own in curves]
        return {
            **scores,
            "f1": fmean([scores["classes"][name]["f1"] for name in self.shared] or [0]),
            "map50": each[0],
            "map": fmean(each),
            "map75": each[5],
            "unknown_classes": [name for name in self.present if name not in self.shared],
        }

    def class_scores(self, thresholds: Thresholds) -> dict[str, ClassScores]:
        counted = self._scores >= self._least(thresholds)[self._classes]
        right, said = (
            np.bincount(self._classes[counted & own], minlength=len(self.labels)).tolist()
            for own in (self._matches >= 0, self._matches != _IN_A_CROWD)
        )
        return {
            name: {
                "precision": right[index] / max(said[index], 1),
                "recall": right[index] / max(int(self._real[index]), 1),
                "f1": 2 * right[index] / max(said[index] + int(self._real[index]), 1),
            }
            for name, index in ((name, self._index[name]) for name in self.labels)
        }

    def class_f1(self, name: str, threshold: float) -> float:
        index = self._index[name]
        matches = self._matches[(self._classes == index) & (self._scores >= threshold)]
        said = int((matches != _IN_A_CROWD).sum())
        return 2 * int((matches >= 0).sum()) / max(said + int(self._real[index]), 1)

    def counts_by_image(self, name: str, threshold: float) -> NDArray[np.int64]:
        """(images, 3): the class's right detections, its wrong ones, and its objects."""
        index, counts = self._index[name], []
        for image in self.images:
            match = image.match[(image.classes == index) & (image.scores >= threshold)]
            counts.append([sum(match >= 0), sum(match == _WRONG), sum(image.truth == index)])
        return np.array(counts, np.int64)

    def best_threshold(self) -> float:
        """The middle of the thresholds whose F1 is within half a point of the best."""
        thresholds = np.arange(5, 96) / 100
        f1 = np.array([fmean(self.class_f1(n, at) for n in self.present) for at in thresholds])
        good = thresholds[f1 >= f1.max() - 0.005]
        return float(good[(len(good) - 1) // 2])

    def mean_average_precision(self, iou: float = IOU) -> float:
        """Where a right detection has to overlap its object by that much."""
        return fmean(float(curve.mean()) for curve in self.precision_curves(iou).values())

    def precision_curves(self, iou: float = IOU) -> dict[str, NDArray[np.float64]]:
        """COCO's: at each of `RECALLS`, a class's best precision at that recall or above."""
        matches = np.concatenate([image.matched(iou) for image in self.images])
        counted = np.concatenate([image.counts_for_map for image in self.images])
        rows = np.flatnonzero(counted & (matches != _IN_A_CROWD))
        rows = rows[np.lexsort((-self._scores[rows], self._classes[rows]))]
        starts = np.searchsorted(self._classes[rows], np.arange(len(self.labels) + 1))
        curves = {}
        for name in self.present:
            index = self._index[name]
            right = (matches[rows[starts[index] : starts[index + 1]]] >= 0).cumsum()
            precision = np.append(right / np.arange(1, len(right) + 1), 0)
            best = np.maximum.accumulate(precision[::-1])[::-1]
            curves[name] = best[np.searchsorted(right / self._real[index], RECALLS)]
        return curves

    def judged(self, thresholds: Thresholds) -> list[Judged]:
        least = self._least(thresholds)
        return [self._judged(image, _counted(image, least)) for image in self.images]

    def _judged(self, image: _Image, rows: NDArray[np.int64]) -> Judged:
        found = np.isin(np.arange(len(image.truth)), image.match[rows])
        missed = ~found
        errors: list[str | None] = [None] * len(rows)
        for place in np.flatnonzero(image.match[rows] == _WRONG):
            overlap, own = image.overlap[rows[place]], image.truth == image.classes[rows[place]]
            errors[place] = BACKGROUND
            for error, fits in (
                (DUPLICATE, own & (overlap >= IOU)),
                (WRONG_NAME, overlap >= IOU),
                (LOOSE_BOX, own & (overlap >= _TOUCHING_IOU)),
            ):
                if fits.any():
                    errors[place], missed[(overlap * fits).argmax()] = error, False
                    break
        names = [self.labels[index] for index in image.classes[rows]]
        return Judged(
            image.boxes[rows], names, image.scores[rows], errors, found.tolist(), missed.tolist()
        )

    def _least(self, thresholds: Thresholds) -> NDArray[np.float32]:
        """For each label. The model never detects one that it has no threshold for."""
        if isinstance(thresholds, Mapping):
            return np.array([thresholds.get(name, 0) for name in self.labels], np.float32)
        return np.full(len(self.labels), thresholds, np.float32)


def _counted(image: _Image, least: NDArray[np.float32]) -> NDArray[np.int64]:
    return np.flatnonzero((image.scores >= least[image.classes]) & (image.match != _IN_A_CROWD))


def _pairs(image: _Image, least: NDArray[np.float32]) -> Iterator[tuple[int, int]]:
    """True and detected class, −1 for background. Right detections are matched first."""
    rows = _counted(image, least)
    match = image.match[rows]
    free = ~np.isin(np.arange(len(image.truth)), match)
    match[match < 0] = _match(image.overlap[rows][match < 0] * free)
    for said, taken in zip(image.classes[rows], match, strict=True):
        yield (image.truth[taken] if taken >= 0 else -1), said
    for missed in np.delete(image.truth, match[match >= 0]):
        yield int(missed), -1


def scorer_for(adapter: Predictor, samples: Sequence[Sample]) -> Scorer:
    found = [detect_sample(adapter, sample) for sample in track(samples, "Detecting")]
    return Scorer(adapter.classes, samples, found)

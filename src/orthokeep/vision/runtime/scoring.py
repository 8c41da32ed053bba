"""Precision, recall, F1, mAP50 and the confusion matrix, all at IoU 0.5."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orthokeep.vision.data import Sample, class_names

_IOU = 0.5
_MAP_DETECTIONS = 100  # for each image and class, as COCO counts them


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


@dataclass(frozen=True)
class _Image:
    """One image's objects, and its detections from the surest down."""

    truth: NDArray[np.int64]
    classes: NDArray[np.int64]
    scores: NDArray[np.float32]
    overlap: NDArray[np.float32]  # (detections, objects)
    match: NDArray[np.int64]  # for each detection, the object of its own class, or −1


def _iou(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    """The area that each pair of boxes shares, over the area that it covers."""
    low = np.maximum(first[:, None, :2], second[:, :2])
    high = np.minimum(first[:, None, 2:], second[:, 2:])
    shared = (high - low).clip(0).prod(2)
    own, other = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return shared / (own[:, None] + other - shared)


def _match(overlap: NDArray[np.float32], least: float = _IOU) -> NDArray[np.int64]:
    """Let each detection in turn take the free object that it overlaps most."""
    overlap, match = overlap.copy(), np.full(len(overlap), -1)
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
        found: Sequence[Sequence[ArrayLike]],
    ) -> None:
        """For each sample, `found` has boxes, class indices and scores, the surest first."""
        self.present = class_names(samples)
        self.labels = [*classes, *(name for name in self.present if name not in classes)]
        self.images = []
        for sample, detections in zip(samples, found, strict=True):
            boxes, indices, scores = map(np.asarray, detections)
            truth = np.array([self.labels.index(name) for name in sample.names], dtype=np.int64)
            overlap = _iou(boxes, np.array(sample.boxes, np.float32).reshape(-1, 4))
            match = _match(overlap * (indices[:, None] == truth))
            self.images.append(_Image(truth, indices, scores, overlap, match))
        self._truth = np.concatenate([image.truth for image in self.images])
        self._classes = np.concatenate([image.classes for image in self.images])
        self._scores = np.concatenate([image.scores for image in self.images])
        self._hits = np.concatenate([image.match >= 0 for image in self.images])

    def scores(self, threshold: float) -> Scores:
        counts = np.zeros((len(self.labels) + 1,) * 2, dtype=int)
        for image in self.images:
            for truth, said in self._pairs(image, threshold):
                counts[truth, said] += 1
        return {
            "f1": self._f1(threshold),
            "map50": self.mean_average_precision(),
            "classes": {name: self._class_scores(name, threshold) for name in self.labels},
            "confusion": {"labels": [*self.labels, "background"], "counts": counts.tolist()},
        }

    def best_threshold(self) -> float:
        """The middle of the thresholds whose F1 is within half a point of the best."""
        thresholds = np.arange(5, 96) / 100
        f1 = np.array([self._f1(threshold) for threshold in thresholds])
        good = thresholds[f1 >= f1.max() - 0.005]
        return float(good[(len(good) - 1) // 2])

    def class_f1(self, name: str, threshold: float) -> float:
        return self._class_scores(name, threshold)["f1"]

    def _f1(self, threshold: float) -> float:
        return fmean(self.class_f1(name, threshold) for name in self.present)

    def _class_scores(self, name: str, threshold: float) -> ClassScores:
        index = self.labels.index(name)
        hits = self._hits[(self._classes == index) & (self._scores >= threshold)]
        right, said, real = int(hits.sum()), len(hits), int((self._truth == index).sum())
        return {
            "precision": right / max(said, 1),
            "recall": right / max(real, 1),
            "f1": 2 * right / max(said + real, 1),
        }

    def mean_average_precision(self, iou: float = _IOU) -> float:
        """Where a right detection has to overlap its object by that much."""
        matches = [
            im.match if iou == _IOU else _match(im.overlap * (im.classes[:, None] == im.truth), iou)
            for im in self.images
        ]
        return fmean(self._average_precision(name, matches) for name in self.present)

    def _average_precision(self, name: str, matches: Sequence[NDArray[np.int64]]) -> float:
        """COCO's: the mean, over 101 recalls, of the best precision at that recall or above."""
        index = self.labels.index(name)
        own = [np.flatnonzero(image.classes == index)[:_MAP_DETECTIONS] for image in self.images]
        scores = np.concatenate(
            [im.scores[rows] for im, rows in zip(self.images, own, strict=True)]
        )
        hits = np.concatenate([match[rows] >= 0 for match, rows in zip(matches, own, strict=True)])
        right = hits[np.argsort(-scores, kind="stable")].cumsum()
        precision = np.append(right / np.arange(1, len(right) + 1), 0)
        best = np.maximum.accumulate(precision[::-1])[::-1]
        recall = right / (self._truth == index).sum()
        return float(best[np.searchsorted(recall, np.linspace(0, 1, 101))].mean())

    def _pairs(self, image: _Image, threshold: float) -> Iterator[tuple[int, int]]:
        """True and detected class, −1 for background. Right detections are matched first."""
        count = int((image.scores >= threshold).sum())
        match = image.match[:count].copy()
        free = ~np.isin(np.arange(len(image.truth)), match)
        match[match < 0] = _match(image.overlap[:count][match < 0] * free)
        for said, taken in zip(image.classes[:count], match, strict=True):
            yield (image.truth[taken] if taken >= 0 else -1), said
        for missed in np.delete(image.truth, match[match >= 0]):
            yield int(missed), -1

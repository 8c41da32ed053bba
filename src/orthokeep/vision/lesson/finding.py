"""Teaching the finder, with its scale chosen on images that it has not learned from.

Least squares gives scores on no useful scale, and the locator may or may not find a new class
already. So the lesson's images are dealt into folds. Each fold is scored by a model solved from the
others, and that decides how far to trust the locator, and how to scale the result to the threshold.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orthokeep.vision.data import Sample
from orthokeep.vision.families.adapter import WithFinder
from orthokeep.vision.families.finder import Rows
from orthokeep.vision.families.types import Detections, Objects
from orthokeep.vision.head.cells import CellTally, solved
from orthokeep.vision.inference.detection import detect_in
from orthokeep.vision.runtime.scoring import Scorer

FOLDS = 3
_KEPT_BYTES = 150e6  # of the features of images, to score them again
_USUAL_SCORE = 0.15  # of least squares, from which an object is likely
_MIXES = (0.0, 0.5, 1.0)  # the finder's share in a class's confidence, beside the locator's
_SCALES = np.geomspace(0.5, 2.5, 17)
_CAUTION = 0.02  # the F1 that a scale of e, or 1/e, has to gain
_SMOOTHING = 0.12  # of the F1 over the scale's logarithm


class FinderLesson:
    def __init__(self, adapter: WithFinder, classes: Sequence[int]) -> None:
        """For those of its `classes` that have a row in the finder, and all their labels."""
        self.classes, self.names = list(classes), [adapter.classes[index] for index in classes]
        self.rows = torch.tensor(classes) - (len(adapter.classes) - adapter.finder.count)
        self.start = {name: one.clone() for name, one in adapter.finder.state_dict().items()}
        features = adapter.finder.scores.shape[2] - 1
        self.tallies = [CellTally(classes, features) for _ in range(FOLDS)]
        self.kept: list[list[tuple[Sample, list[Tensor]]]] = [[] for _ in range(FOLDS)]
        self.objects, self.room = torch.zeros(FOLDS, len(classes)), _KEPT_BYTES

    def keep(self, fold: int, sample: Sample, inputs: Sequence[Tensor]) -> None:
        """Once for each image, with the features of its plain view."""
        self.objects[fold] += torch.tensor([sample.names.count(name) for name in self.names])
        if self.room > 0:
            self.kept[fold].append((sample, [maps.half() for maps in inputs]))
            self.room -= sum(maps.nbytes for maps in self.kept[fold][-1][1])

    @torch.no_grad()
    def count(
        self, fold: int, adapter: WithFinder, inputs: Any, truth: Objects, views: int
    ) -> None:
        self.tallies[fold].add(adapter.located(inputs), truth, views)

    @torch.no_grad()
    def solve_into(self, adapter: WithFinder, without: Callable[[int], WithFinder]) -> None:
        """`without(fold)` gives a copy whose class head has not seen that fold."""
        adapter.finder.load_state_dict(self.start)
        if not (seen := self.objects.sum(0) > 0).any():
            return
        mixes, scales = self._chosen(adapter.threshold, without)
        rows = _rows(*solved(self.tallies), mixes, scales, adapter.threshold)
        rows = Rows(*(part[seen] for part in rows))
        adapter.finder.blend(self.rows[seen], rows, self.objects.sum(0)[seen])

    def _chosen(
        self, threshold: float, without: Callable[[int], WithFinder]
    ) -> tuple[Tensor, Tensor]:
        """For each class, its mix and its scale. With too few images to try, the middle ones."""
        ones = torch.ones(len(self.classes))
        usable = [
            fold
            for fold in range(FOLDS)
            if self.kept[fold] and self.objects.sum() > self.objects[fold].sum()
        ]
        if not usable:
            return ones / 2, ones
        found: dict[float, list[Detections]] = {mix: [] for mix in _MIXES}
        for fold in usable:
            trial = without(fold)
            scores, shifts = solved([one for n, one in enumerate(self.tallies) if n != fold])
            for mix in _MIXES:
                trial.finder.objects.zero_()
                trial.finder.blend(
                    self.rows, _rows(scores, shifts, mix * ones, ones, threshold), ones
                )
                for sample, kept in self.kept[fold]:
                    found[mix].append(detect_in(trial, [x.float() for x in kept], sample.size))
        samples = [sample for fold in usable for sample, _ in self.kept[fold]]
        scorers = [Scorer(trial.classes, samples, found[mix]) for mix in _MIXES]
        mixes, scales = zip(*(_best(scorers, name, threshold) for name in self.names), strict=True)
        return torch.tensor(mixes), torch.tensor(scales)


def _best(scorers: Sequence[Scorer], name: str, threshold: float) -> tuple[float, float]:
    f1 = np.array([[one.class_f1(name, threshold / scale) for scale in _SCALES] for one in scorers])
    logs = np.log(_SCALES)
    kernel = np.exp(-0.5 * ((logs[:, None] - logs) / _SMOOTHING) ** 2)
    merit = f1 @ kernel / kernel.sum(0) - _CAUTION * logs**2
    merit[len(_MIXES) // 2] += _CAUTION
    mix, scale = np.unravel_index(merit.argmax(), merit.shape)
    return _MIXES[mix], float(_SCALES[scale])


def _rows(scores: Tensor, shifts: Tensor, mixes: Tensor, scales: Tensor, threshold: float) -> Rows:
    gains = scales * mixes * threshold / _USUAL_SCORE
    return Rows(scores * gains[:, None, None], shifts, scales * (1 - mixes))

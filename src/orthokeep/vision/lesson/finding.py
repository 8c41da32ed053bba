"""Teaching the finder, with its scale chosen on images that it has not learned from.

Least squares gives scores on no useful scale, and the locator may or may not find a new class
already. So each fold of the lesson's images is scored by a model solved from the others, and that
decides how far to trust the locator, and how to scale the result to the threshold.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.vision.data import Sample
from orthokeep.vision.families.base import WithFinder
from orthokeep.vision.families.finder import Finder
from orthokeep.vision.head.cells import CellTally, mean_scores, solved
from orthokeep.vision.lesson.folds import FOLDS, Folds
from orthokeep.vision.runtime.detections import Detections, Labels
from orthokeep.vision.runtime.scoring import Scorer, smoothed

_USUAL_SCORE = 0.15  # of least squares, from which an object is likely
_OF_THE_MEAN = 0.85  # of the held-out objects' scores, which takes its place for a class seen alone
_HIGHEST_THRESHOLD = 0.9  # that is tried, since confidences are cut off at 1
# The weights of the locator's objectness and of the finder's score, in a class's confidence.
_MIXES = ((1.0, 0.0), (0.5, 1.0), (0.0, 1.0))
_USUAL_MIX = 1  # its index
_SCALES = np.geomspace(0.4, 2.5, 21)
_CAUTION = 0.02  # the F1 that another mix must gain, and a scale of e or 1/e
_CAUTION_OF_FEW = 8.0  # over the number of objects, is what that scale must gain besides


class _Trial(NamedTuple):
    """A model, and the finder's weights, that were solved without one fold."""

    adapter: WithFinder
    scores: Floats
    shifts: Floats


class FinderLesson:
    def __init__(self, adapter: WithFinder, classes: Sequence[int], folds: Folds) -> None:
        """For those of its `classes` that have a row in the finder, and all their labels."""
        self.classes, self.names = list(classes), [adapter.classes[index] for index in classes]
        self.rows = np.array(classes) - adapter.trained
        self.start = adapter.finder_rows()
        self.tallies = [CellTally(classes, self.start.scores.shape[2]) for _ in range(FOLDS)]
        self.objects, self.folds = np.zeros((FOLDS, len(classes))), folds
        self.all_objects = 0  # of any class, with the pseudo-labels

    def note(self, fold: int, sample: Sample) -> None:
        """Once for each image."""
        self.objects[fold] += [sample.names.count(name) for name in self.names]
        self.all_objects += len(sample.names)

    def count(self, fold: int, adapter: WithFinder, inputs: Any, truth: Labels, views: int) -> None:
        self.tallies[fold].add(adapter.cells(inputs), truth, views)

    def solve_into(self, adapter: WithFinder, without: Mapping[int, WithFinder]) -> None:
        """`without` has copies whose class head has not seen a fold. Nor will their finder."""
        each, threshold = self.objects.sum(1), adapter.threshold
        trials = {
            fold: _Trial(copy, *solved([t for n, t in enumerate(self.tallies) if n != fold]))
            for fold, copy in without.items()
            if each[fold] < each.sum()
        }
        units = threshold / self._likely_scores(trials)
        chosen, objects = self._chosen(threshold, units, trials), self.objects.sum(0)
        rows = _rows(*solved(self.tallies), chosen, units, objects)
        adapter.set_finder(adapter.finder_rows().blended(self.rows, rows))
        for fold, (copy, scores, shifts) in trials.items():
            rows = _rows(scores, shifts, chosen, units, objects - self.objects[fold])
            copy.set_finder(self.start.blended(self.rows, rows))

    def _likely_scores(self, trials: Mapping[int, _Trial]) -> Floats:
        """From which each class is detected.

        Among other objects, a finder learns to be silent on those, and the usual score serves. One
        that has seen its class alone fires on any object, so it must come near its held-out scores.
        """
        held_out = [(trial.scores, self.tallies[fold]) for fold, trial in trials.items()]
        own = (_OF_THE_MEAN * mean_scores(held_out, _USUAL_SCORE)).clip(min=_USUAL_SCORE)
        objects = self.objects.sum(0)
        alone = (1 - (self.all_objects - objects) / objects.clip(min=1)).clip(min=0)
        return _USUAL_SCORE * (own / _USUAL_SCORE) ** alone

    def _chosen(self, threshold: float, units: Floats, trials: Mapping[int, _Trial]) -> Floats:
        """(classes, 2): each one's mix, times its scale. With too few images, the usual one."""
        mixes = np.array(_MIXES)[:, None].repeat(len(self.classes), 1)
        if not trials:
            return mixes[_USUAL_MIX]
        found: list[list[Detections]] = [[] for _ in mixes]
        fresh = self.start._replace(objects=0 * self.start.objects)  # so only the new rows count
        for fold, (trial, scores, shifts) in trials.items():
            for mix, own in zip(mixes, found, strict=True):
                rows = _rows(scores, shifts, mix, units, np.ones(len(mix)))
                trial.set_finder(fresh.blended(self.rows, rows))
                own += [kept.detected_by(trial) for kept in self.folds.kept[fold]]
        samples = [kept.sample for fold in trials for kept in self.folds.kept[fold]]
        scorers = [Scorer(trial.classes, samples, own) for own in found]
        counts = [sum(sample.names.count(name) for sample in samples) for name in self.names]
        pairs = zip(self.names, counts, strict=True)
        return np.stack([_best(scorers, name, count, threshold) for name, count in pairs])


def _best(scorers: Sequence[Scorer], name: str, objects: int, threshold: float) -> Floats:
    """`scorers` has one for each mix. A few objects can justify only a small departure."""
    limits = (threshold / _SCALES).clip(max=max(threshold, _HIGHEST_THRESHOLD))
    f1 = np.array([[one.class_f1(name, limit) for limit in limits] for one in scorers])
    # What the class takes from the others counts too. Their labels are mostly the old detections.
    others = [other for other in scorers[0].present if other != name]
    f1 += [[sum(one.class_f1(other, threshold) for other in others)] for one in scorers]
    logs, caution = np.log(_SCALES), _CAUTION + _CAUTION_OF_FEW / max(objects, 1)
    merit = smoothed(f1, logs) - caution * logs**2
    merit[_USUAL_MIX] += _CAUTION
    mix, scale = np.unravel_index(merit.argmax(), merit.shape)
    return np.array(_MIXES[mix]) * _SCALES[scale]


def _rows(scores: Floats, shifts: Floats, mixes: Floats, units: Floats, objects: Floats) -> Finder:
    """`units` turn each class's scores into confidences."""
    trust, gains = mixes.T
    return Finder(scores * (gains * units)[:, None, None], shifts, trust, objects)

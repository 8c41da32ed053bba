"""Turning totals for groups of images into labels for the model's own detections.

The gradient of a total pushes all of a group's detections alike, and so cannot tell them apart.
Instead, each class is a Gaussian over the detections' features. A new class is the cluster whose
size follows its totals from group to group, which expectation maximisation finds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import correlation
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from orthokeep.arrays import Floats, Indices, double, softmax, with_zeros
from orthokeep.core.memory.eigen import eigh
from orthokeep.core.memory.statistics import RunningStatistics, Statistics
from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import one_for_each_object
from orthokeep.vision.data.totals import Group, Total
from orthokeep.vision.models.inference.detection import detect_in
from orthokeep.vision.models.inference.features import view_features
from orthokeep.vision.models.inference.views import view_of
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Embedder, names_every_object
from orthokeep.vision.runtime import inference

_ROUNDS = 30
_DAMPING = 0.01  # of the covariance
_SCARCEST, _SCARCE_DAMPING = 3.0, 0.25  # features for each old object, and the damping for each
_MISCOUNTED = 0.2  # the variance that each object adds to a count
_REMEMBERED, _GUESSED = 200, 1  # objects, as which an old class's mean counts
_FIRST_SHARE = 0.1  # of the detections, with which a cluster starts
_AXES = 3
_LEAST_GROUPS, _LEAST_CORRELATION = 4, 0.4
_SUREST = 20.0  # log-odds, which a total can still overrule


def check_learns_from_totals(model: Model) -> Embedder:
    """A model that names its objects by class statistics needs those to tell a new object."""
    if names_every_object(model.adapter) and not model.statistics:
        raise InputError(
            "learning from totals needs a model with class statistics: a pretrained backbone, and "
            "the method auto or input"
        )
    return Embedder.of(model.editable)


def assigned(model: Model, groups: Sequence[Group]) -> list[Sample]:
    """The images, with each detection as an object of the class that it most likely is."""
    statistics, adapter = model.statistics_of_every_class, check_learns_from_totals(model)
    if not (groups := [group for group in groups if group.images]):
        raise InputError("the totals have no images")
    named = {name for group in groups for name, total in group.totals.items() if total.amount > 0}
    classes = adapter.classes + sorted(named.difference(adapter.classes))
    images = [(index, image) for index, group in enumerate(groups) for image in group.images]
    samples, features = zip(
        *(_detected(adapter, image) for _, image in track(images, "Detecting")), strict=True
    )
    sizes = np.array([len(sample.names) for sample in samples])
    if sizes.sum() < 2:
        raise InputError("the model finds no objects in these images; draw boxes instead")
    said = np.array([classes.index(name) for sample in samples for name in sample.names])
    rows, remembered = np.concatenate(features), _REMEMBERED if statistics else _GUESSED
    points, means = _whitened(statistics or _statistics_of(rows, said, len(adapter.classes)), rows)
    owners = np.array([index for index, _ in images]).repeat(sizes)
    mixture = _Mixture(
        points,
        np.square(points).sum(1),
        means,
        said,
        _Totals.of(groups, classes, owners),
        remembered,
    )
    fits = map(mixture.fitted, mixture.starts())
    alone, shares = min(fits, key=lambda fit: mixture.totals.misfit(fit[0]))
    best, lengths = shares.argmax(1), np.array([len(group.images) for group in groups])
    for index in range(len(means), len(classes)):
        if index not in best or not mixture.totals.followed(alone, index, lengths):
            raise InputError(
                f"no kind of detection follows the totals of {classes[index]}; give more groups, "
                "or draw boxes if the model does not find those objects at all"
            )
    labelled = [
        replace(sample, names=tuple(classes[index] for index in own))
        for sample, own in zip(samples, np.split(best, sizes.cumsum()[:-1]), strict=True)
    ]
    new = classes[len(means) :]  # Labels of a known class would have its detector learn it anew.
    return labelled if statistics or not new else [one.only(new) for one in labelled]


def _statistics_of(features: Floats, said: Indices, classes: int) -> Statistics:
    """For a model that has none. Its means hold the new objects too, so they count for little."""
    (running := RunningStatistics(classes, features.shape[1])).add(features, said)
    return running.statistics()


def _detected(adapter: Embedder, image: Sample) -> tuple[Sample, Floats]:
    with inference():
        inputs = view_features(adapter, [view_of(adapter, image)])
    found = adapter.confident(detect_in(adapter, inputs, image.size))
    if not names_every_object(adapter):  # It may give one object several names.
        found = one_for_each_object(found)
    names = tuple(adapter.classes[index] for index in found.classes)
    sample = replace(image, names=names, boxes=tuple(map(tuple, found.boxes.tolist())))
    boxes = view_of(adapter, sample).labels(adapter.classes).boxes
    with inference():
        return sample, adapter.embeddings(inputs, [boxes])


def _whitened(statistics: Statistics, features: Floats) -> tuple[Floats, Floats]:
    """The features and the old classes' means, where the classes' covariance is the identity.

    A covariance from fewer objects than features has directions in which nothing seemed to vary.
    Distances along those would outweigh any total, so they are damped and shortened.
    """
    values, vectors = eigh(statistics.covariance())
    scarcity = float(np.clip(statistics.size / statistics.counts.sum(), 1, _SCARCEST))
    damping = _DAMPING + _SCARCE_DAMPING * (scarcity - 1)
    whitening = vectors / (values.clip(min=0) + damping * values.mean() + 1e-12) ** 0.5 / scarcity
    return features[:, : statistics.size] @ whitening, double(statistics.means) @ whitening


class _Totals(NamedTuple):
    members: Floats  # (groups, detections)
    amounts: Floats  # (groups, classes), as are the next two
    deviations: Floats
    given: Floats
    counted: NDArray[np.bool_]  # (groups, 1)

    @classmethod
    def of(cls, groups: Sequence[Group], classes: Sequence[str], owners: Indices) -> "_Totals":
        rows = [[(*g.totals.get(n, Total(0)), n in g.totals) for n in classes] for g in groups]
        amounts, deviations, given = np.array(rows, np.float64).transpose(2, 0, 1)
        counted = np.array([[group.counted] for group in groups])
        return cls(np.eye(len(groups))[:, owners], amounts, deviations, given, counted)

    def wanted(self, shares: Floats) -> tuple[Floats, Floats]:
        """As counts, with their precisions. One object weighs what makes the sums agree."""
        found, weighed = self.members @ shares, self.given * ~self.counted
        masses = self.amounts.sum(0) / (found * weighed).sum(0).clip(min=1) + 1e-12
        for _ in range(2):  # so that a vague total counts for little
            weights = weighed * (found + 1) / (found + 1 + (self.deviations / masses) ** 2)
            masses = (weights * self.amounts).sum(0) / ((weights * found).sum(0) + 1e-9) + 1e-12
        each = np.where(self.counted, 1.0, masses)
        counts = self.amounts / each
        return counts, self.given / (_MISCOUNTED * counts + 0.01 + (self.deviations / each) ** 2)

    def misfit(self, shares: Floats) -> float:
        """As a share of each total, so that a small cluster has no advantage."""
        counts, precisions = self.wanted(shares)
        typical = (counts * self.given).sum(0) / self.given.sum(0).clip(min=1) + 1
        weights = 1 / (1 + 1 / (precisions * typical + 1e-12))
        return float((weights * ((self.members @ shares - counts) / typical) ** 2).sum())

    def followed(self, shares: Floats, index: int, images: Indices) -> bool:
        """Whether a cluster is large enough, and rises and falls with its totals where they do."""
        given = self.given[:, index] > 0
        found, counts = (self.members @ shares)[given, index], self.wanted(shares)[0][given, index]
        rates = np.stack([found, counts]) / images[given]
        if found.sum() < counts.sum() / 2:
            return False
        if len(found) < _LEAST_GROUPS or rates[1].std(ddof=1) < 0.1 * rates[1].mean():
            return True
        return bool(rates[0].std() and correlation(*rates.tolist()) >= _LEAST_CORRELATION)

    def matched(self, logits: Floats, before: Floats, pushes: Floats) -> Floats:
        """Each detection's chances, with each group's classes pushed toward their totals.

        The `pushes` go on from the last round's, in place.
        """
        counts, precisions = self.wanted(before)
        for _ in range(3):
            shares = softmax(logits + self.members.T @ pushes)
            slope = precisions * (counts - self.members @ shares) - pushes
            bend = 2 * precisions * (self.members @ (shares * (1 - shares))) + 1
            pushes += (slope / bend).clip(-4, 4)
        return softmax(logits + self.members.T @ pushes)


class _Mixture(NamedTuple):
    points: Floats  # (detections, features)
    lengths: Floats  # squared
    old_means: Floats
    said: Indices  # by the model as it is
    totals: _Totals
    remembered: float  # as how many objects an old class's mean counts

    def starts(self) -> Iterator[Floats]:
        """First chances. The new classes take the detections that lie furthest some way."""
        totals, known = self.totals, len(self.old_means)
        old = np.eye(totals.amounts.shape[1])[self.said]
        if known == old.shape[1]:
            yield old
            return
        odd = self.points - self.old_means[self.said]
        density = totals.amounts[:, known:] / totals.members.sum(1, keepdims=True).clip(min=1)
        density = totals.members.T @ (density / density.max(0).clip(min=1e-12))
        ridge = 1e-3 * len(odd) * np.eye(density.shape[1])
        ways = [np.linalg.solve(density.T @ density + ridge, density.T @ odd)]
        ways += [(density - density.mean(0)).T @ odd]
        if density.shape[1] == 1:
            axes = eigh(odd.T @ odd)[1].T[-_AXES:]
            ways += [*axes[:, None], *-axes[:, None]]
            ways += [odd[self.said == k].mean(0, keepdims=True) for k in np.unique(self.said)]
        for way in ways:
            reach = (odd @ way.T).argsort(0).argsort(0) / len(odd) * (density > 0)
            chosen = (reach >= np.quantile(reach, 1 - _FIRST_SHARE, 0)) * (density > 0)
            shares = np.concatenate([old[:, :known] * ~chosen.any(1, keepdims=True), chosen], 1)
            yield shares / shares.sum(1, keepdims=True)

    def fitted(self, shares: Floats) -> tuple[Floats, Floats]:
        """Each detection's chances by the clusters alone, and with the totals."""
        pushes = np.zeros_like(self.totals.amounts)
        for _ in range(_ROUNDS):
            logits = self._logits(shares)
            shares = self.totals.matched(logits, shares, pushes)
        return softmax(logits), shares

    def _logits(self, shares: Floats) -> Floats:
        """A point is left out of each mean, or in many dimensions it would hold on to any."""
        points, more = self.points, shares.shape[1] - len(self.old_means)
        weights = with_zeros(np.full(len(self.old_means), self.remembered), more)
        sums = shares.T @ points + with_zeros(self.remembered * self.old_means, more, 0)
        sizes = (shares.sum(0) + weights).clip(min=1e-6)
        rest = (sizes - shares).clip(min=0.5)
        means = sums / sizes[:, None]
        squares = self.lengths[:, None] - 2 * points @ means.T + np.square(means).sum(1)
        # A mean of few is further from all.
        squares *= np.square(sizes.clip(min=0.5) / rest) / (1 + 1 / rest)
        logits = -squares / 2 + np.log(shares.sum(0) + 1e-6)
        return (logits - logits.max(1, keepdims=True)).clip(min=-_SUREST)

"""Labelled objects that the old model took for another class, and whether they really are of it.

A model gives most new objects some old name, so that alone means little. But those lie far from the
old class's mean, and objects that have only been given the wrong name do not.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.core.memory.statistics import Statistics
from orthokeep.vision.data.boxes import IOU, as_boxes, overlaps
from orthokeep.vision.data.sample import Box
from orthokeep.vision.learning.folds import KeptImage
from orthokeep.vision.learning.targets.pseudo_labels import false_detections
from orthokeep.vision.models.inference.views import box_scale
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.protocols import Predictor, Solvable
from orthokeep.vision.review.changes import SURE, certainties

_LEAST_IMAGES = 3  # that show such objects
# The most that their mean may be from the old class's, squared: as a share of the distance to that
# class's nearest neighbour, and of their own distances.
_OF_A_NEIGHBOUR, _OF_THEIR_OWN = 0.35, 0.06
_LEAST_SHARE = 0.25  # of a class's labels, where that distance is known
_MOST_OF_THEM = 0.7  # and where it is not, if the class is a new one


class Lookalikes(NamedTuple):
    """Objects that are labelled as one class, and are likely to be of another."""

    label: str  # empty for detections that are said to be false
    old: str  # that other class
    objects: int
    labels: int  # of `label`, in all


class _Object(NamedTuple):
    image: KeptImage
    box: Box


def lookalikes_in(
    old: Model, images: Sequence[KeptImage], absent: Collection[str]
) -> Iterator[Lookalikes]:
    """With class statistics, also among the detections that are refuted or of `absent` classes."""
    labels = Counter(name for image in images for name in image.labelled.names)
    statistics = old.statistics_of_every_class
    groups = _taken_for_others(old.adapter, images, bool(statistics))
    groups |= _called_false(old.adapter, images, absent) if statistics else {}
    for (label, name), objects in sorted(groups.items()):
        total = labels[label] or len(objects)
        share = len(objects) / total
        if share < _LEAST_SHARE or len({id(one.image) for one in objects}) < _LEAST_IMAGES:
            continue
        if statistics and all(one.image.inputs for one in objects):
            alike = _lie_near(Solvable.of(old.adapter), statistics, name, objects)
        else:
            alike = label in old.classes or share >= _MOST_OF_THEM
        if alike:
            yield Lookalikes(label, name, len(objects), total)


def _taken_for_others(
    old: Predictor, images: Sequence[KeptImage], faint_too: bool
) -> dict[tuple[str, str], list[_Object]]:
    """By their label, and the name that the old model gave them."""
    objects = defaultdict(list)
    for image in images:
        found = image.before.at(certainties(old, image.before) >= (0 if faint_too else SURE))
        for label, box in zip(image.labelled.names, image.labelled.boxes, strict=True):
            said = [old.classes[n] for n in found.classes[overlaps(box, found.boxes)[0] >= IOU]]
            if said and label not in said:
                objects[label, said[0]].append(_Object(image, box))
    return objects


def _called_false(
    old: Predictor, images: Sequence[KeptImage], absent: Collection[str]
) -> dict[tuple[str, str], list[_Object]]:
    objects = defaultdict(list)
    for image in images:
        false = false_detections(image.labelled, image.before, old.classes, absent)
        for box, said in zip(false.boxes.tolist(), false.classes, strict=True):
            objects["", old.classes[said]].append(_Object(image, tuple(box)))
    return objects


def _lie_near(old: Solvable, statistics: Statistics, name: str, objects: Sequence[_Object]) -> bool:
    """The squared distance of their mean comes from pairs of objects in different images.

    Otherwise the noise of a small mean would add to it.
    """
    index, means = old.classes.index(name), statistics.means.astype(np.float32)
    features = np.concatenate([_features(old, one) for one in objects])[:, : statistics.size]
    own, others = (
        statistics.whitened(points - means[index], old.head_damping)
        for points in (features, means[statistics.counts > 0])
    )
    images = np.array([id(one.image) for one in objects])
    distance, apart = (own @ own.T)[images[:, None] != images].mean(), np.square(others).sum(1)
    limits = [_OF_THEIR_OWN * np.square(own).sum(1).mean(), *(_OF_A_NEIGHBOUR * apart[apart > 0])]
    return bool(distance <= min(limits))


def _features(old: Solvable, one: _Object) -> Floats:
    assert one.image.inputs
    sample, inputs = one.image.labelled, old.inputs_from(one.image.inputs())
    scale = box_scale(sample.size, old.input_side(sample.size))
    return old.embeddings(inputs, [as_boxes(one.box) * scale])

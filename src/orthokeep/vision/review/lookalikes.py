"""Labelled objects that the old model took for another class, and whether they really are of it.

A model gives most new objects some old name, so that alone means little. But those lie far from the
old class's mean, and objects that have only been given the wrong name do not.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.core.memory.statistics import Statistics
from orthokeep.vision.families.base import BaseAdapter, Solvable
from orthokeep.vision.inference.views import box_scale
from orthokeep.vision.lesson.folds import Kept
from orthokeep.vision.models.model import Model
from orthokeep.vision.runtime.detections import Detections, as_boxes
from orthokeep.vision.runtime.scoring import IOU, overlaps

_LEAST_IMAGES = 3  # that show such objects
# The most that their mean may be from the old class's, squared: as a share of the distance to that
# class's nearest neighbour, and of their own distances.
_OF_A_NEIGHBOUR, _OF_THEIR_OWN = 0.35, 0.06
_LEAST_SHARE = 0.25  # of a class's labels, where that distance is known
_MOST_OF_THEM = 0.7  # and where it is not, if the class is a new one
_SURE = 0.25  # of the way from the threshold to 1


class Lookalikes(NamedTuple):
    """Objects that are labelled as one class, and are likely to be of another."""

    label: str
    old: str  # that other class
    objects: int
    labels: int  # of `label`, in all
    relabelled: float  # the share of them that get the label's name when they are held out


class _Object(NamedTuple):
    image: Kept
    box: int


def sure(adapter: BaseAdapter, found: Detections) -> Detections:
    """Fainter detections come and go by chance."""
    return found.above(adapter.threshold + _SURE * (1 - adapter.threshold))


def lookalikes_in(
    old: Model,
    new: BaseAdapter,
    images: Sequence[Kept],
    held_out: Sequence[tuple[Kept, Detections]],
) -> Iterator[Lookalikes]:
    labels = Counter(name for image in images for name in image.labelled.names)
    solvable, statistics = old.adapter.solvable(), None if old.rates else old.statistics
    found = {id(image): new.confident(own) for image, own in held_out}
    for (label, name), objects in sorted(
        _taken_for_others(old.adapter, images, bool(statistics)).items()
    ):
        share = len(objects) / labels[label]
        if share < _LEAST_SHARE or len({id(one.image) for one in objects}) < _LEAST_IMAGES:
            continue
        if solvable and statistics and all(one.image.inputs for one in objects):
            alike = _lie_near(solvable, statistics, name, objects)
        else:
            alike = label in old.classes or share >= _MOST_OF_THEM
        if alike:
            said = [
                _names_at(one, found[id(one.image)], new)
                for one in objects
                if id(one.image) in found
            ]
            relabelled = sum(label in own and name not in own for own in said) / max(len(said), 1)
            yield Lookalikes(label, name, len(objects), labels[label], relabelled)


def _taken_for_others(
    old: BaseAdapter, images: Sequence[Kept], faint_too: bool
) -> dict[tuple[str, str], list[_Object]]:
    """By their label, and the name that the old model gave them."""
    objects = defaultdict(list)
    for image in images:
        assert image.before
        found = image.before if faint_too else sure(old, image.before)
        for box, label in enumerate(image.labelled.names):
            if (said := _names_at(_Object(image, box), found, old)) and label not in said:
                objects[label, said[0]].append(_Object(image, box))
    return objects


def _names_at(one: _Object, found: Detections, adapter: BaseAdapter) -> list[str]:
    near = overlaps(one.image.labelled.boxes[one.box], found.boxes)[0] >= IOU
    return [adapter.classes[index] for index in found.classes[near]]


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
    sample, inputs = one.image.labelled, old.unpacked(one.image.inputs())
    scale = box_scale(sample.size, old.input_side(sample.size))
    return old.described(inputs, [as_boxes(sample.boxes[one.box]) * scale])

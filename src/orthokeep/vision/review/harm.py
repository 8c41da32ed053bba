"""What a lesson has likely cost the old classes, judged with none of their images."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from orthokeep.arrays import Floats, all_to_numpy
from orthokeep.core.memory.movement import likely_confusions, movement
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.lesson.folds import Kept
from orthokeep.vision.lesson.pseudo_labels import without_objects
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.records import Estimate
from orthokeep.vision.review.lookalikes import Lookalikes, sure
from orthokeep.vision.runtime.detections import Detections
from orthokeep.vision.runtime.outputs import class_ids, reported
from orthokeep.vision.runtime.scoring import IOU, overlaps

_LEAST_DETECTIONS = 10  # of a class, as which the lost ones count at least


class Harm(NamedTuple):
    estimate: Estimate
    takers: dict[str, str]  # for an old class, the class that gains most of its objects
    taken: dict[str, float]  # by a class, of the old ones' objects, in average classes' worth


def harm_of(
    old: Model,
    new: BaseAdapter,
    learned: Sequence[tuple[Kept, Detections]] = (),
    unlabelled: Collection[str] = (),
    lookalikes: Sequence[Lookalikes] = (),
) -> Harm:
    """A class's fall is the largest of three.

    They come from the class statistics, from its old detections that are gone in `learned`, and
    from its objects among the labels, whose fate its other objects will share.
    """
    lost = _lost_detections(new, learned, unlabelled)
    harm = Harm({"moved": 0.0, "forgetting": None, "classes": {}}, {}, {})
    before, was, now = (
        all_to_numpy(old.adapter.learning_weights()),
        old.adapter.solvable(),
        new.solvable(),
    )
    if old.statistics and was and now and not old.rates:
        before.pop(was.head_names()[0], None)
        confusions = likely_confusions(old.statistics, was.head(), now.head())
        harm = _by_statistics(*confusions, old.statistics.counts, new.classes)
    if old.adapter.steps_can_harm():
        harm.estimate["moved"] = movement(
            old.required_memory, before, all_to_numpy(new.learning_weights())
        )
    falls = harm.estimate["classes"]
    falls |= {name: max(fall, falls.get(name, fall)) for name, fall in lost.items()}
    for one in lookalikes:
        if (fall := _fall_if_lost(one.relabelled)) > falls.get(one.old, 0):
            falls[one.old], harm.takers[one.old] = fall, one.label
    return harm


def _fall_if_lost(share: float) -> float:
    """In F1, for a class of whose objects that share is no longer found."""
    return share / (2 - share)


def _by_statistics(before: Floats, after: Floats, counts: Floats, outputs: Sequence[str]) -> Harm:
    ids, names = class_ids(outputs), reported(outputs)

    def by_class(confusion: Floats) -> Floats:
        """In objects, with a last row and column for the removed classes."""
        rows, columns = (ids[:count] % (len(names) + 1) for count in confusion.shape)
        objects = np.zeros((len(names) + 1, len(names) + 1))
        np.add.at(objects, (rows[:, None], columns), confusion * counts[:, None])
        return objects

    was, now = by_class(before), by_class(after)
    real = was.sum(1)[:-1]
    known = real.nonzero()[0].tolist()
    recalls = [one.diagonal()[known] / real[known] for one in (was, now)]
    f1 = [
        2 * recall / (1 + recall + _wrong(one, known))
        for recall, one in zip(recalls, (was, now), strict=True)
    ]
    gains = (now - was)[:-1, :-1]
    np.fill_diagonal(gains, 0)
    estimate: Estimate = {
        "moved": 0.0,
        "forgetting": float((recalls[0] - recalls[1]).mean()) if known else 0.0,
        "classes": dict(zip((names[n] for n in known), (f1[0] - f1[1]).tolist(), strict=True)),
    }
    takers = {names[n]: names[int(gains[n].argmax())] for n in known if gains[n].max() > 0}
    taken = gains.sum(0).clip(min=0) / (real[known].mean() if known else 1)
    return Harm(estimate, takers, dict(zip(names, taken.tolist(), strict=True)))


def _wrong(objects: Floats, known: list[int]) -> Floats:
    """Other classes' objects that get each class's name, as a share of its own objects."""
    return (objects.sum(0) - objects.diagonal())[known] / objects.sum(1)[known]


def _lost_detections(
    new: BaseAdapter, learned: Sequence[tuple[Kept, Detections]], classes: Collection[str]
) -> dict[str, float]:
    """As a fall in F1. A labelled object was meant to change its name, and is left out."""
    were, lost = Counter[str](), Counter[str]()
    for kept, found in learned:
        assert kept.before
        labels = kept.labelled.boxes
        old, now = without_objects(sure(new, kept.before), labels), new.confident(found)
        same = old.classes[:, None] == now.classes
        stays = (same & (overlaps(old.boxes, now.boxes) >= IOU)).any(1)
        were.update(new.classes[index] for index in old.classes)
        lost.update(new.classes[index] for index in old.classes[~stays])
    shares = {n: lost[n] / max(were[n], _LEAST_DETECTIONS) for n in sorted(were) if n in classes}
    return {name: _fall_if_lost(share) for name, share in shares.items()}

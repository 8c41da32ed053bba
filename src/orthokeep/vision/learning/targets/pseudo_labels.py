"""Pseudo-labels: the model's own detections, in place of labels that the images lack."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections, nms, overlaps
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.protocols import Predictor

_SAME_IOU = 0.4
_TWICE_IOU = 0.7
_PART_OF = 0.8  # of its own area inside a labelled box


def unlabelled_classes(
    known: Sequence[str], named: Collection[str], labels: str, absent: Collection[str] = ()
) -> list[str]:
    """The `known` classes that may be in the images without a label.

    `named` are the classes that the labels name. No other is ever guessed to be absent.
    """
    if labels not in ("auto", "all", "new"):
        raise InputError(f"labels must be auto, all or new, not {labels!r}")
    if labels == "all":
        return []
    complete = () if labels == "new" and set(named).difference(known) else named
    return [name for name in known if name not in complete and name not in absent]


def pseudo_labelled(
    adapter: Predictor, samples: Sequence[Sample], unlabelled: Collection[str]
) -> list[Sample]:
    """With the model's detections of the `unlabelled` classes added."""
    if not unlabelled:
        return list(samples)
    classes = adapter.classes
    return [
        with_detections(one, adapter.confident(detect_sample(adapter, one)), classes, unlabelled)
        for one in track(samples, "Labelling")
    ]


def with_detections(
    sample: Sample, found: Detections, classes: Sequence[str], unlabelled: Collection[str]
) -> Sample:
    """With the detections of `unlabelled` classes added, unless its labels speak against them."""
    doubtful = [*sample.refuted, *(box for _, box in sample.crowds)]
    found = found.at(np.flatnonzero((overlaps(found.boxes, doubtful) <= _SAME_IOU).all(1)))
    found = found.at(~on_objects(found, sample.boxes))
    # Some models give one object several names.
    best = found.at(nms(overlaps(found.boxes, found.boxes) > _TWICE_IOU, found.scores))
    added = best.at(np.array([classes[index] in unlabelled for index in best.classes], bool))
    return replace(
        sample,
        names=sample.names + tuple(classes[index] for index in added.classes),
        boxes=sample.boxes + tuple(map(tuple, added.boxes.tolist())),
    )


def false_detections(
    sample: Sample, found: Detections, classes: Sequence[str], complete: Collection[str]
) -> Detections:
    """Those that the sample refutes, and those of the `complete` classes that are on no label."""
    false = np.isin(found.classes, [n for n, name in enumerate(classes) if name in complete])
    false &= (overlaps(found.boxes, sample.boxes) <= _SAME_IOU).all(1)
    false |= (overlaps(found.boxes, sample.refuted) > _SAME_IOU).any(1)
    return found.at(false)


def on_objects(found: Detections, boxes: ArrayLike, inside: float = _PART_OF) -> NDArray[np.bool_]:
    """Whether each detection is of one of these objects, or of a part of one."""
    same = overlaps(found.boxes, boxes) > _SAME_IOU
    same |= overlaps(found.boxes, boxes, of_first=True) > inside
    return np.asarray(same.any(1))

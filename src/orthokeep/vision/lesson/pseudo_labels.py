"""Pseudo-labels: the model's own detections, in place of labels that the images lack."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torchvision.ops import box_area, nms

from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.types import Detections
from orthokeep.vision.inference.detection import detect_sample

_SAME_IOU = 0.4
_TWICE_IOU = 0.7
_PART_OF = 0.8  # of its own area inside a labelled box


def unlabelled_classes(
    known: Sequence[str], named: Collection[str], labels: str, *, all_in: bool = True
) -> list[str]:
    """The `known` classes that may be in the images without a label.

    `named` are the classes that the labels name. Labels that bring no new class, and name either
    nothing or most of the known classes, are a correction: what they leave out is not there. That
    is guessed only once the labels are `all_in`, since the first few cannot show it.
    """
    if labels not in ("auto", "all", "new"):
        raise InputError(f"labels must be auto, all or new, not {labels!r}")
    unnamed = [name for name in known if name not in named]
    if labels == "all":
        return []
    if labels == "new":
        return list(known) if set(named).difference(known) else unnamed
    correction = set(known).issuperset(named) and (not named or len(named) > len(unnamed))
    return [] if correction and all_in else unnamed


def pseudo_labelled(
    adapter: Adapter, samples: Sequence[Sample], unlabelled: Collection[str]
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
    """With the detections of `unlabelled` classes added, except those of a labelled object."""
    boxes, indices, scores = without_objects(found, torch.tensor(sample.boxes).view(-1, 4))
    best = nms(boxes, scores, _TWICE_IOU).tolist()  # some models give one object several names
    added = [row for row in best if classes[int(indices[row])] in unlabelled]
    return replace(
        sample,
        names=sample.names + tuple(classes[index] for index in indices[added]),
        boxes=sample.boxes + tuple(map(tuple, boxes[added].tolist())),
    )


def without_objects(found: Detections, boxes: Tensor) -> Detections:
    """Leave out the detections of these objects."""
    others = ~_same_object(found.boxes, boxes)
    return Detections(*(part[others] for part in found))


def _same_object(found: Tensor, labelled: Tensor) -> Tensor:
    low = found[:, None, :2].maximum(labelled[:, :2])
    high = found[:, None, 2:].minimum(labelled[:, 2:])
    shared, own = (high - low).clamp(min=0).prod(2), box_area(found)[:, None]
    overlap = shared / (own + box_area(labelled) - shared)
    return ((overlap > _SAME_IOU) | (shared > _PART_OF * own)).any(1)

"""The tensors that pass between a PyTorch family and the code that takes its steps."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from orthokeep.arrays import to_torch
from orthokeep.vision.data.boxes import Detections

Transform = Callable[[Image.Image], Tensor]  # a classifier's way from an image to its input


class Targets(NamedTuple):
    """One image's labels, for a loss."""

    boxes: Tensor  # (objects, 4): x0, y0, x1, y1
    classes: Tensor  # (objects,): indices into the model's classes

    @classmethod
    def of(cls, labels: Detections, device: torch.device) -> "Targets":
        return cls(to_torch(labels.boxes).to(device), to_torch(labels.classes).to(device))


class Term(NamedTuple):
    """One part of the loss."""

    total: Tensor
    targets: int = 1  # how many it sums over
    outputs: Tensor | None = None  # of the network, from which it was computed, if they are known

    def mean(self) -> Tensor:
        return self.total / max(self.targets, 1)


class Loss(NamedTuple):
    """A term is None where it takes no steps."""

    localisation: Term | None
    classification: Term | None = None

    def mean(self) -> Tensor:
        return torch.stack([term.mean() for term in self if term]).sum()


class Example(NamedTuple):
    """One view of one image, in a lesson with epochs."""

    inputs: Any  # what `prepare` made of it
    objects: Targets  # only those that have a label
    filled: Targets  # those, and the old model's detections of the unlabelled classes
    refuted: Tensor  # the boxes of detections that are known to be false
    unlabelled: Collection[int]  # the old classes that may be there without a label
    notes: dict[str, Any]  # for the adapter to keep what it works out about this view


class LessonData(NamedTuple):
    """All that such a lesson has. A class that is in neither list is absent from its images."""

    labelled: Sequence[int]  # the classes that have boxes
    unlabelled: Collection[int]
    examples: Iterable[Example]  # each image as it is
    old_scenes: Iterable[Example]  # likewise: unlabelled photos, which show no new class


StepLoss = Callable[[Sequence[Example]], Tensor]  # of one step's views


def signed_sum(outputs: Tensor) -> Tensor:
    return (outputs * torch.randn_like(outputs).sign()).sum()[None]

"""The values that pass between an adapter and the code that all families share."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from orthokeep.vision.runtime.found import Found
from orthokeep.vision.runtime.outputs import class_ids

Transform = Callable[[Image.Image], Tensor]  # a classifier's way from an image to its input

FOLDER = "/"  # as `Traits.saved_as`


class Objects(NamedTuple):
    boxes: Tensor  # (objects, 4): x0, y0, x1, y1
    classes: Tensor  # (objects,): indices into the model's classes


class Detections(NamedTuple):
    boxes: Tensor
    classes: Tensor
    scores: Tensor

    def above(self, threshold: float | Tensor) -> "Detections":
        """`threshold` is one for all, or one for each detection."""
        kept = self.scores >= threshold
        return Detections(*(part[kept] for part in self))

    def named(self, classes: Sequence[str]) -> Found:
        boxes, indices, scores = (part.numpy() for part in self)
        return Found(boxes, scores, [classes[one] for one in indices], class_ids(classes)[indices])


class ClassRows(NamedTuple):
    layer: Any  # with a `weight`, and perhaps a `bias`
    rows: Tensor  # (outputs, rows of each). Any other row belongs to no class.

    @classmethod
    def by_anchor(cls, layer: Any, classes: int) -> "ClassRows":
        return cls(layer, torch.arange(len(layer.weight)).view(-1, classes).T)

    @classmethod
    def by_class(cls, layer: Any, classes: int, each: int = 1) -> "ClassRows":
        return cls(layer, torch.arange(classes * each).view(classes, each))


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
    """One view of one image, in a lesson that has a `Schedule`."""

    inputs: Any  # what `prepare` made of it
    objects: Objects  # only those that have a label
    unlabelled: Collection[int]  # the old classes that may be there without one
    old_scene: bool  # it is an unlabelled photo of the old scene, which shows no new class
    notes: dict[str, Any]  # for the adapter to keep what it works out about this view


@dataclass(frozen=True)
class Schedule:
    """How a family learns that needs to see each new image several times."""

    steps: int  # of Adam, at most
    batch: int  # views of new images in a step
    rate: float  # the peak learning rate
    class_rate: float | None = None  # that of the class layers, if it is another
    views: int = 2  # of each new image
    most_views: int = 10**6  # of all the images together, though each always has one
    epochs: int = 100  # passes over the images, at most, which shortens a lesson on a few
    old_batch: int = 2  # photos of the old scene that join each step, if there are any
    damping: float | None = None  # of the memory, as in `orthokeep.remember`
    budget: str | None = None  # of the memory, unless the user gives one


@dataclass(frozen=True)
class Traits:
    """What the shared code must know of a family before it calls it."""

    has_boxes: bool = True  # or else it classifies whole images
    background: int = 1  # how many of the first outputs may be no class at all
    scales_frames: bool = False  # its `prepare_images` takes whole frames, and arrays too
    stride: int = 1  # the input's sides are multiples of this
    mirrors: tuple[int, ...] = (0,)  # the axes along which a view may be mirrored
    zoom: tuple[float, float] = (0.8, 1.2)  # the least and the most in a view
    stepped_views: int = 4  # of an image, where the class outputs take one step for each
    schedule: Schedule | None = None  # without one, each image is seen once
    saved_as: str = ""  # the suffix of its library's own format, or FOLDER; empty for our file

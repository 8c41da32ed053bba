"""What differs between families of models. All the rest of learning is shared."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import Self

from orthokeep.core.modes import training_repeatably

ClassLayer = nn.Linear | nn.Conv2d

_NEW_CLASS_HANDICAP = 4.0
_LONGEST_SIDE = 2048  # an image is scaled down to this before a model scales it its own way


class Objects(NamedTuple):
    boxes: Tensor  # (objects, 4): x0, y0, x1, y1
    classes: Tensor  # (objects,): indices into the model's classes


class Detections(NamedTuple):
    boxes: Tensor
    classes: Tensor
    scores: Tensor

    def above(self, threshold: float) -> "Detections":
        return Detections(*(part[self.scores >= threshold] for part in self))


class Term(NamedTuple):
    """One part of the loss."""

    total: Tensor
    targets: int = 1  # how many it sums over
    outputs: Tensor | None = None  # of the network, from which it was computed, if they are known

    def mean(self) -> Tensor:
        return self.total / max(self.targets, 1)


class Loss(NamedTuple):
    """A term is None where it takes no steps."""

    locating: Term | None
    naming: Term | None = None

    def mean(self) -> Tensor:
        return torch.stack([term.mean() for term in self if term]).sum()


class Adapter(ABC):
    """Lets `remember` and `add_classes` work on a family of models.

    A subclass says where the class outputs are, which parts learn, and how to get a loss and
    detections. It is handed one image at a time, with the model in the mode that the call needs.

    Attributes:
        model: The user's model.
        classes: A name for each class output, in order.
        threshold: The score from which a detection counts.
    """

    model: nn.Module
    classes: list[str]
    threshold: float = 0.5

    # Names with an underscore are for orthokeep's own use, here and in its subclasses.
    _background: ClassVar[int] = 1  # how many of the first outputs may be no class at all
    _stride: ClassVar[int] = 1  # the input's sides are multiples of this
    _mirrors: ClassVar[tuple[int, ...]] = (0,)  # the axes along which a view may be mirrored
    _stepped_views: ClassVar[int] = 4  # of an image, where the class outputs take steps

    def __init__(self, model: nn.Module, classes: Sequence[str]) -> None:
        self.model, self.classes = model, list(classes)

    @abstractmethod
    def class_layers(self) -> Sequence[ClassLayer]:
        """The layers that give class scores: a row for each class, for each anchor in turn."""

    @abstractmethod
    def learning(self) -> Sequence[nn.Module]:
        """The parts that may change. The others are frozen, and need no memory."""

    @abstractmethod
    def loss(self, inputs: Any, boxes: Tensor, classes: Tensor) -> tuple[Tensor | None, Tensor]:
        """The loss of locating the objects, and that of naming them. Their scale is free."""

    @abstractmethod
    def detect(self, inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes in the image's pixels, class indices and scores."""

    def prepare(self, images: Tensor) -> Any:
        """The `inputs` for a batch of RGB images in [0, 1]. By default, those images."""
        return images

    def add_classes(self, names: Sequence[str]) -> None:
        """Give each an output that starts below the average class, and so wins nowhere."""
        for layer in self.class_layers():
            grow(layer, len(self.classes), len(names), handicap=_NEW_CLASS_HANDICAP)
        self.classes += names

    @property
    def device(self) -> torch.device:
        return self.class_layers()[0].weight.device

    def copy(self) -> Self:
        """One that can learn by itself."""
        return deepcopy(self)

    @property
    def _frozen_name(self) -> str | None:
        """Names what `prepare` computes, if that is a list of tensors which is worth keeping."""
        return None

    def _longer_side(self, size: tuple[int, int]) -> int:
        return min(max(size), _LONGEST_SIDE)

    def _terms(self, inputs: Any, objects: Objects) -> Loss:
        with training_repeatably(self.model):
            terms = self.loss(inputs, *objects)
        return Loss(*(Term(t) if t is not None and t.requires_grad else None for t in terms))

    def _probe(self, inputs: Any, objects: Objects) -> Tensor:
        """For one image, a random signed sum of the outputs that matter.

        Its gradient is a Gauss-Newton column. Unlike the loss's gradient, it does not vanish on the
        images that the model gets right, which are the ones to keep. A cross-entropy's curvature is
        close to the size of its gradient there, which stands in for it.
        """
        with _outputs_of(self.class_layers()) as outputs:
            locating, naming = self._terms(inputs, objects)
        assert naming
        deltas = torch.autograd.grad(naming.total, outputs, retain_graph=True)
        weighted = [(x * d.abs().sqrt()).flatten() for x, d in zip(outputs, deltas, strict=True)]
        return signed_sum(torch.cat(weighted)) + (locating.total if locating else 0)


class Solvable(Adapter):
    """A model that names objects with one linear layer, which class statistics can solve."""

    _background = 0
    _damping: ClassVar[float] = 0.1  # of the solution; see `Tally.solve_into`

    @property
    def _naming_layer(self) -> nn.Linear:
        (layer,) = self.class_layers()
        assert isinstance(layer, nn.Linear)
        return layer

    @abstractmethod
    def _described(self, inputs: Any, boxes: Sequence[Tensor], *, exactly: bool = False) -> Tensor:
        """That layer's input for the boxes of every image, by default set a little off."""

    def _useful_features(self, across: float) -> int:
        """How many of those inputs tell of objects that are so many pixels across."""
        return self._naming_layer.in_features

    def _correction(self, inputs: Any, old: Self, boxes: Tensor, complete: bool) -> Loss:
        """What is left for steps to learn once that layer is solved."""
        return Loss(None)


def signed_sum(outputs: Tensor) -> Tensor:
    return (outputs * torch.randn_like(outputs).sign()).sum()[None]


@torch.no_grad()
def grow(layer: ClassLayer, classes: int, more: int, each: int = 1, handicap: float = 0) -> None:
    """Add classes like the average one, to a layer whose rows are (anchors, classes, each)."""
    for name, below in (("weight", 0), ("bias", handicap)):
        if (old := getattr(layer, name)) is not None:
            rows = old.unflatten(0, (-1, classes, each))
            new = (rows.mean(1, keepdim=True) - below).repeat_interleave(more, 1)
            setattr(layer, name, nn.Parameter(torch.cat([rows, new], 1).flatten(0, 2)))
    size = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
    setattr(layer, size, len(layer.weight))


@contextmanager
def _outputs_of(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *call: outputs.append(call[2])))
        yield outputs

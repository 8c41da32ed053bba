"""The one seam between a family of models and the commands, which all families share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from hashlib import sha256
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor
from typing_extensions import Self

from orthokeep.core.modes import training_repeatably, unwrapped
from orthokeep.errors import InputError
from orthokeep.io.tensorfile import Section
from orthokeep.vision.families.cells import Located
from orthokeep.vision.families.finder import Finder
from orthokeep.vision.families.growing import HANDICAP, ClassLayer, grow
from orthokeep.vision.families.joining import Placement, Pupil, add_changes
from orthokeep.vision.families.types import (
    ClassRows,
    Detections,
    Example,
    Loss,
    Objects,
    Term,
    Traits,
    Transform,
)
from orthokeep.vision.runtime.outputs import reported

if TYPE_CHECKING:
    from onnx import ModelProto

_LONGEST_SIDE = 2048  # an image is scaled down to this before a model scales it its own way
_SILENT = -1000.0  # the logit of an output that is never to be chosen


class Adapter(ABC):
    """Lets every command work on a family of models.

    A subclass must say where the class outputs are, which parts learn, and how to get a loss and
    detections. It is handed one image at a time, with the model in the mode that the call needs.
    The four abstract methods, `prepare`, `add_classes` and `copy` are public. The other members
    have defaults, and are there for the families that come with orthokeep.

    Attributes:
        model: The user's model.
        classes: A name for each class output, in order.
        threshold: The score from which a detection counts.
    """

    model: nn.Module
    classes: list[str]
    threshold: float = 0.5
    own_thresholds: Mapping[str, float] = MappingProxyType({})  # of the classes that have one
    traits: Traits = Traits()
    file_section: ClassVar[str | None] = None  # the name under which our own file holds the family
    file_version: ClassVar[int] = 1  # of that section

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
        """The loss of locating the objects, and that of classifying them. Their scale is free."""

    @abstractmethod
    def detect(self, inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes in the image's pixels, class indices and scores."""

    def prepare(self, images: Tensor) -> Any:
        """The `inputs` for a batch of RGB images in [0, 1]. By default, those images."""
        return images

    def add_classes(self, names: Sequence[str]) -> None:
        """Give each an output that starts below the average class, and so wins nowhere."""
        for layer in self.class_layers():
            grow(layer, len(self.classes), len(names), handicap=HANDICAP)
        self.classes += names

    def copy(self) -> Self:
        """One that can learn by itself."""
        return deepcopy(self)

    @property
    def device(self) -> torch.device:
        return self.class_layers()[0].weight.device

    # What it reports.

    def thresholds(self) -> dict[str, float]:
        """For each class."""
        return dict.fromkeys(reported(self.classes), self.threshold) | dict(self.own_thresholds)

    def confident(self, found: Detections) -> Detections:
        """Those that reach their class's threshold."""
        least = [self.own_thresholds.get(name, self.threshold) for name in self.classes]
        return found.above(torch.tensor(least)[found.classes])

    def name_outputs(self, names: Sequence[str]) -> None:
        """Its weights already have a row for each."""
        for module in self.model.modules():
            if getattr(module, "num_classes", None) == len(self.classes):
                module.num_classes = len(names)  # type: ignore[assignment]
        self.classes = list(names)

    def class_rows(self) -> list[ClassRows]:
        """All the layers that grow with the classes."""
        return [ClassRows.by_anchor(layer, len(self.classes)) for layer in self.class_layers()]

    @torch.no_grad()
    def silence(self, output: int) -> None:
        """Make the network never choose this output."""
        scoring = self.class_layers()
        for layer, rows in self.class_rows():
            if layer in scoring and layer.bias is not None:
                layer.weight[rows[output]], layer.bias[rows[output]] = 0, _SILENT

    def join(self, pupils: Sequence[Pupil[Self]]) -> list[Placement]:
        """Take on what its pupils have learned. It already has outputs for their classes.

        If its layers widen to hold theirs side by side, it returns where each pupil's inputs lie.
        """
        add_changes(self, pupils)
        return []

    # What input it takes.

    def input_side(self, size: tuple[int, int]) -> int:
        """The longer side to which an image of this width and height is scaled."""
        return min(max(size), _LONGEST_SIDE)

    def prepare_images(self, images: Sequence[Image.Image]) -> Any:
        """`prepare` for pictures of one size. A family that resizes pictures can start here."""
        return self.prepare(torch.stack([*map(pil_to_tensor, images)]).to(self.device) / 255)

    @property
    def frozen_key(self) -> str | None:
        """Names what `prepare` computes, if that is a list of tensors which no lesson changes."""
        return None

    def network_summary(self) -> tuple[str, int]:
        """The network's name and the longer side of its input, for `inspect`."""
        return type(self.model).__name__, self.input_side((_LONGEST_SIDE, _LONGEST_SIDE))

    # How it learns.

    def real_classes(self) -> list[str]:
        """Without the outputs that stand for no kind of object, which messages leave out."""
        return reported(self.classes[self.traits.background :])

    def fixed_classes(self) -> list[str]:
        """Those whose scores no lesson can change."""
        return []

    def solvable(self) -> "Solvable | None":
        """Itself, if its class head can be solved from class statistics."""
        return None

    def loss_terms(self, inputs: Any, objects: Objects) -> Loss:
        """`loss` in training mode. A family that knows its outputs adds them to each term."""
        with training_repeatably(self.model):
            terms = self.loss(inputs, *objects)
        return Loss(*(Term(t) if t is not None and t.requires_grad else None for t in terms))

    def memory_probe(self, inputs: Any, objects: Objects) -> Tensor:
        """For one image, a sum with random signs of the outputs that must not move.

        The memory is made of its gradients. Unlike the loss's gradient, they do not vanish on the
        images that the model gets right, which are the ones to keep. Each output is weighted by the
        root of the loss's curvature in it, for which a cross-entropy's gradient stands in.
        """
        with _outputs_of(self.class_layers()) as outputs:
            localisation, classification = self.loss_terms(inputs, objects)
        assert classification
        deltas = torch.autograd.grad(classification.total, outputs, retain_graph=True)
        weighted = [(x * d.abs().sqrt()).flatten() for x, d in zip(outputs, deltas, strict=True)]
        return signed_sum(torch.cat(weighted)) + (localisation.total if localisation else 0)

    def start_lesson(self, old: Self) -> None:  # noqa: B027
        """Before the first step of a `Schedule`, move the new weights to where they learn best."""

    def epoch_loss(self, batch: Sequence[Example], old: Self) -> Tensor:
        """One step's loss, for a family with a `Schedule`. `old` is as before the lesson."""
        raise NotImplementedError

    # How a registered family is recognised, opened and saved.

    @classmethod
    def recognises_model(cls, model: object) -> bool:
        return False

    @classmethod
    def from_model(
        cls, model: Any, classes: Sequence[str] | None, transform: Transform | None
    ) -> Self:
        """On a copy of a model that it recognises. Without `classes`, they are the model's own."""
        raise NotImplementedError

    def returned_as(self, given: Any) -> Any:
        """Its model, as the kind of object that it was made from, and in that one's modes."""
        old = unwrapped(given)
        for own, theirs in zip(self.model.modules(), old.modules(), strict=True):
            own.training = theirs.training
        for parameter, before in zip(self.model.parameters(), old.parameters(), strict=True):
            parameter.requires_grad_(before.requires_grad)
        return self.model

    @classmethod
    def recognises_file(cls, path: Path) -> bool:
        """Whether another library saved a model of this family there. It must be quick."""
        return False

    @classmethod
    def read_file(cls, path: Path) -> Self:
        raise NotImplementedError

    def write_file(self, path: Path) -> None:
        """In its library's own format, for a family whose traits name one."""
        raise NotImplementedError

    def check_destination(self, path: Path) -> None:  # noqa: B027
        """Refuse a place that `write_file` must not fill."""

    def file_header(self) -> dict[str, Any] | None:
        """All that `from_section` needs to build the network again. None if only code can."""
        return None

    def file_tensors(self) -> dict[str, Tensor]:
        return self.model.state_dict()

    @classmethod
    def from_section(cls, section: Section) -> Self:
        """From that header and the model's weights."""
        raise NotImplementedError

    def onnx_graph(self, frame_size: tuple[int, int], *, fixed: bool) -> "ModelProto":
        raise InputError(f"export {self.network_summary()[0]} with its own library")


class Solvable(Adapter):
    """A model that classifies with one linear layer, which class statistics can solve."""

    head_damping: float = 0.1  # of the solution; see `Tally.solve_into`
    trained_elsewhere: ClassVar[bool] = False  # so its rows may know more than a few labels do

    def solvable(self) -> Self:
        return self

    @property
    def class_head(self) -> nn.Linear:
        (layer,) = self.class_layers()
        assert isinstance(layer, nn.Linear)
        return layer

    @abstractmethod
    def box_features(
        self, inputs: Any, boxes: Sequence[Tensor], *, exactly: bool = False
    ) -> Tensor:
        """The class head's input for the boxes of every image, by default shifted a little."""

    def useful_features(self, across: float) -> int:
        """How many of those inputs tell of objects that are so many pixels across."""
        return self.class_head.in_features

    def correction_loss(self, inputs: Any, old: Self, objects: Objects, complete: bool) -> Loss:
        """What is left for steps to learn once the class head is solved."""
        return Loss(None)

    def with_finder(self) -> "WithFinder | None":
        """Itself, if where its added classes are can be solved too."""
        return None


class WithFinder(Solvable):
    """A detector in which a linear layer over each cell's features finds the added classes."""

    finder: Finder

    def with_finder(self) -> Self:
        return self

    @abstractmethod
    def located(self, inputs: Any) -> Located:
        """What the frozen layers make of one image, which is the finder's input."""


def learning_parameters(adapter: Adapter) -> dict[str, Tensor]:
    return {name: p for name, p in adapter.model.named_parameters() if p.requires_grad}


def digest_of(weights: Mapping[str, Tensor]) -> bytes:
    """Their SHA-256."""
    digest = sha256()
    for tensor in weights.values():
        digest.update(tensor.cpu().numpy().tobytes())
    return digest.digest()


def signed_sum(outputs: Tensor) -> Tensor:
    return (outputs * torch.randn_like(outputs).sign()).sum()[None]


def output_names(count: int, given: Sequence[str] | None, own: Sequence[str] = ()) -> list[str]:
    """For `count` class outputs: the names given, or else the model's own, or else numbers."""
    if given is None:
        return list(own) if len(own) == count else [str(index) for index in range(count)]
    if isinstance(given, str) or len(given) != count:
        raise InputError(
            f"the model has {count} class outputs, but {len(given)} classes are named; give a "
            "name for each output, also for a detector's background"
        )
    return list(given)


def load_weights(adapter: Adapter, section: Section) -> None:
    try:
        adapter.model.load_state_dict(section.tensors)
    except RuntimeError as error:
        raise InputError(
            f"damaged: its weights do not fit {adapter.network_summary()[0]}"
        ) from error


@contextmanager
def _outputs_of(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *call: outputs.append(call[2])))
        yield outputs

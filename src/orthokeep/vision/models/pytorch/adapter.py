"""The base of every family in PyTorch, and the ways in which one can be opened."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor
from typing_extensions import Self

from orthokeep.arrays import Floats, Named, all_to_numpy, all_to_torch, to_numpy, to_torch
from orthokeep.core.modes import training_repeatably, unwrapped
from orthokeep.errors import InputError
from orthokeep.io.tensorfile import Section
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.devices import choose_device
from orthokeep.vision.models.outputs import BIAS_OFFSET, DISABLED_LOGIT
from orthokeep.vision.models.protocols import LONGEST_SIDE, Embedder, Replica, Solvable, Steppable
from orthokeep.vision.models.pytorch.class_rows import (
    ClassRows,
    add_changes,
    assign,
    grow,
)
from orthokeep.vision.models.pytorch.tensors import (
    Example,
    LessonData,
    Loss,
    StepLoss,
    Targets,
    Term,
    Transform,
    signed_sum,
)


class Adapter(Steppable):
    """Lets every command work on a family of models.

    A subclass must say where the class outputs are, which parts learn, and how to get a loss and
    detections. It is handed one image at a time, with the model in the mode that the call needs.
    Its abstract methods, `prepare`, `add_classes` and `copy` are public. The rest implements the
    protocols from those.

    Attributes:
        model: The user's model.
        classes: A name for each class output, in order.
        threshold: The score from which a detection counts.
    """

    def __init__(self, model: nn.Module, classes: Sequence[str]) -> None:
        self.model, self.classes = model, list(classes)

    @abstractmethod
    def learning(self) -> Sequence[nn.Module]:
        """The parts that may change. The others are frozen, and need no memory."""

    @abstractmethod
    def loss(self, inputs: Any, boxes: Tensor, classes: Tensor) -> tuple[Tensor | None, Tensor]:
        """The localisation loss and the classification loss. Their scale is free."""

    @abstractmethod
    def detect(self, inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes in the image's pixels, class indices and scores."""

    def prepare(self, images: Tensor) -> Any:
        """The `inputs` for a batch of RGB images in [0, 1]. By default, those images."""
        return images

    # Predictor

    def network_summary(self) -> tuple[str, int]:
        return type(self.model).__name__, self.input_side((LONGEST_SIDE, LONGEST_SIDE))

    def copy(self) -> Self:
        return deepcopy(self)

    @property
    def device(self) -> torch.device:
        return self.class_layers()[0].weight.device

    def move_to(self, device: str | None) -> None:
        self.model.to(choose_device(device))

    def prepare_images(self, images: Sequence[Image.Image]) -> Any:
        return self.prepare(torch.stack([*map(pil_to_tensor, images)]).to(self.device) / 255)

    def inputs_from(self, cached: Sequence[NDArray[Any]]) -> list[Tensor]:
        device = self.device
        tensors = (to_torch(one).to(device) for one in cached)
        return [one.float() if one.is_floating_point() else one for one in tensors]

    @torch.no_grad()
    def detections(self, inputs: Any) -> Detections:
        boxes, classes, scores = map(to_numpy, self.detect(inputs))
        return Detections(boxes, classes, scores)

    # Editable

    def weights(self, *names: str) -> Named:
        state = {name: attrgetter(name)(self.model) for name in names} or self.model.state_dict()
        return all_to_numpy(state)

    def assign(self, weights: Named) -> None:
        assign(self.model, all_to_torch(weights))

    def add_classes(self, names: Sequence[str]) -> None:
        for layer in self.class_layers():
            grow(layer, len(self.classes), len(names), bias_offset=BIAS_OFFSET)
        self.classes += names

    def name_outputs(self, names: Sequence[str]) -> None:
        for module in self.model.modules():
            if getattr(module, "num_classes", None) == len(self.classes):
                module.num_classes = len(names)  # type: ignore[assignment]
        self.classes = list(names)

    @torch.no_grad()
    def disable_output(self, output: int) -> None:
        scoring = self.class_layers()
        for layer, rows in self.class_rows():
            if layer in scoring and layer.bias is not None:
                layer.weight[rows[output]], layer.bias[rows[output]] = 0, DISABLED_LOGIT

    def merge(self, replicas: Sequence[Replica[Self]]) -> None:
        add_changes(self, replicas)

    # Steppable

    def class_rows(self) -> list[ClassRows]:
        return [ClassRows.by_anchor(layer, len(self.classes)) for layer in self.class_layers()]

    def loss_terms(self, inputs: Any, targets: Targets) -> Loss:
        with training_repeatably(self.model):
            terms = self.loss(inputs, *targets)
        return Loss(*(Term(t) if t is not None and t.requires_grad else None for t in terms))

    def start_lesson(self, old: Self, data: LessonData) -> StepLoss | None:
        def loss(batch: Sequence[Example]) -> Tensor:
            return torch.stack([self.loss_terms(x.inputs, x.filled).mean() for x in batch]).mean()

        return loss

    def memory_probe(self, inputs: Any, targets: Targets) -> Tensor:
        """A cross-entropy's gradient stands in for its curvature."""
        with _outputs_of(self.class_layers()) as outputs:
            localisation, classification = self.loss_terms(inputs, targets)
        assert classification
        deltas = torch.autograd.grad(classification.total, outputs, retain_graph=True)
        weighted = [(x * d.abs().sqrt()).flatten() for x, d in zip(outputs, deltas, strict=True)]
        return signed_sum(torch.cat(weighted)) + (localisation.total if localisation else 0)


class EmbeddingAdapter(Adapter, Embedder):
    @abstractmethod
    def box_features(self, inputs: Any, boxes: Sequence[Tensor]) -> Tensor:
        """`embeddings` in torch."""

    @torch.no_grad()
    def embeddings(self, inputs: Any, boxes: Sequence[Floats]) -> Floats:
        return to_numpy(self.box_features(inputs, [to_torch(b).to(self.device) for b in boxes]))


class SolvableAdapter(EmbeddingAdapter, Solvable):
    @property
    def class_head(self) -> nn.Linear:
        (layer,) = self.class_layers()
        assert isinstance(layer, nn.Linear)
        return layer

    def head_names(self) -> tuple[str, str]:
        own = {*self.class_head.parameters()}
        weight, bias = (name for name, one in self.model.named_parameters() if one in own)
        return weight, bias


class FromModel(Adapter):
    """A family that takes its library's models as a user holds them in Python."""

    @classmethod
    @abstractmethod
    def recognises_model(cls, model: object) -> bool: ...

    @classmethod
    @abstractmethod
    def from_model(
        cls, model: Any, classes: Sequence[str] | None, transform: Transform | None
    ) -> Self:
        """On a copy of it. Without `classes`, they are the model's own."""

    def returned_as(self, given: Any) -> Any:
        """Its model, as the kind of object that it was made from."""
        return in_the_modes_of(self.model, given)


class FromFile(Adapter):
    """A family that opens its library's files."""

    @classmethod
    @abstractmethod
    def recognises_file(cls, path: Path) -> bool:
        """It must be quick."""

    @classmethod
    @abstractmethod
    def read_file(cls, path: Path) -> Self: ...


class FromSection(Adapter):
    """A family that can be built again from a section of our own file."""

    file_section: ClassVar[str]
    file_versions: ClassVar[tuple[int, ...]] = (1,)  # that it reads. It writes the last.

    @abstractmethod
    def file_header(self) -> dict[str, Any] | None:
        """All that `from_section` needs beside the weights. None if only code can build it."""

    @classmethod
    @abstractmethod
    def from_section(cls, section: Section) -> Self: ...


def load_weights(adapter: Steppable, section: Section) -> None:
    try:
        adapter.model.load_state_dict(all_to_torch(section.tensors))
    except RuntimeError as error:
        name = adapter.network_summary()[0]
        raise InputError(f"damaged: its weights do not fit {name}") from error


def learning_parameters(adapter: Steppable) -> dict[str, Tensor]:
    return {name: p for name, p in adapter.model.named_parameters() if p.requires_grad}


def in_the_modes_of(model: nn.Module, given: nn.Module) -> nn.Module:
    """Training or not, and frozen or not, layer by layer."""
    old = unwrapped(given)
    for own, theirs in zip(model.modules(), old.modules(), strict=True):
        own.training = theirs.training
    for parameter, before in zip(model.parameters(), old.parameters(), strict=True):
        parameter.requires_grad_(before.requires_grad)
    return model


def same_network(stock: nn.Module, own: nn.Module) -> bool:
    """Whether the two have the same layers, set up alike, with weights of the same shapes."""

    def structure(model: nn.Module) -> tuple[str, dict[str, tuple[int, ...]]]:
        return repr(model), {key: tuple(one.shape) for key, one in model.state_dict().items()}

    return structure(stock) == structure(own)


@contextmanager
def _outputs_of(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *call: outputs.append(call[2])))
        yield outputs

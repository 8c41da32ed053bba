"""The seam as a PyTorch model meets it."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor
from typing_extensions import Self

from orthokeep.arrays import Floats, Named, all_to_numpy, all_to_torch, to_numpy, to_torch
from orthokeep.core.memory.fitting import fitted
from orthokeep.core.memory.memory import Memory
from orthokeep.core.modes import training_repeatably, unwrapped
from orthokeep.errors import InputError
from orthokeep.io.tensorfile import Section
from orthokeep.vision.devices import choose_device, fast_arithmetic
from orthokeep.vision.families.base import (
    HANDICAP,
    LONGEST_SIDE,
    SILENT,
    BaseAdapter,
    Projection,
    Slope,
    Solvable,
)
from orthokeep.vision.families.growing import ClassLayer, assign, grow
from orthokeep.vision.families.joining import add_changes
from orthokeep.vision.families.pupils import Pupil
from orthokeep.vision.families.slopes import fixed_slopes, sized_slopes
from orthokeep.vision.families.types import (
    ClassRows,
    Example,
    Loss,
    Material,
    Objects,
    StepLoss,
    Term,
    Transform,
)
from orthokeep.vision.runtime.detections import Detections, Labels

if TYPE_CHECKING:
    from onnx import ModelProto

    from orthokeep.vision.families.exported.learnable import Learnable


class Adapter(BaseAdapter):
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

    def move_to(self, device: str | None) -> None:
        self.model.to(choose_device(device))

    def differentiable(self) -> Self:
        return self

    # What it reports.

    @torch.no_grad()
    def detections(self, inputs: Any) -> Detections:
        return Detections(*map(to_numpy, self.detect(inputs)))

    @torch.no_grad()
    def appearance(self, inputs: Any, boxes: Floats) -> Floats:
        return to_numpy(self.box_features(inputs, [to_torch(boxes).to(self.device)]))

    def box_features(self, inputs: Any, boxes: Sequence[Tensor]) -> Tensor:
        """A row for each box of each image. Only a class head's are asked for in batches."""
        raise InputError(f"{type(self).__name__} has no features by which to compare objects")

    def name_outputs(self, names: Sequence[str]) -> None:
        for module in self.model.modules():
            if getattr(module, "num_classes", None) == len(self.classes):
                module.num_classes = len(names)  # type: ignore[assignment]
        self.classes = list(names)

    def class_rows(self) -> list[ClassRows]:
        """All the layers that grow with the classes."""
        return [ClassRows.by_anchor(layer, len(self.classes)) for layer in self.class_layers()]

    @torch.no_grad()
    def silence(self, output: int) -> None:
        scoring = self.class_layers()
        for layer, rows in self.class_rows():
            if layer in scoring and layer.bias is not None:
                layer.weight[rows[output]], layer.bias[rows[output]] = 0, SILENT

    def join(self, pupils: Sequence[Pupil[Self]]) -> None:
        add_changes(self, pupils)

    # What input it takes.

    def allow_mirroring(self, allowed: bool) -> None:
        """In training and in lessons. Text and arrows are other things in a mirror."""
        self.traits = self.traits if allowed else replace(self.traits, mirrors=())

    def prepare_images(self, images: Sequence[Image.Image]) -> Any:
        """`prepare` for pictures of one size. A family that resizes pictures can start here."""
        return self.prepare(torch.stack([*map(pil_to_tensor, images)]).to(self.device) / 255)

    @contextmanager
    def exactly(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield

    def roughly(self) -> AbstractContextManager[object]:
        return fast_arithmetic(self.device)

    def packed(self, inputs: Sequence[Tensor], dtype: str) -> list[NDArray[Any]]:
        def kept(one: Tensor) -> Tensor:
            own = getattr(torch, dtype) if one.is_floating_point() else one.dtype
            return one.to("cpu", own, copy=True)

        return [to_numpy(kept(one)) for one in inputs]

    def unpacked(self, kept: Sequence[NDArray[Any]]) -> list[Tensor]:
        device = self.device
        tensors = (to_torch(one).to(device) for one in kept)
        return [one.float() if one.is_floating_point() else one for one in tensors]

    def objects(self, labels: Labels) -> Objects:
        return Objects(*(to_torch(part).to(self.device) for part in labels))

    def network_summary(self) -> tuple[str, int]:
        return type(self.model).__name__, self.input_side((LONGEST_SIDE, LONGEST_SIDE))

    # How it learns.

    def weights(self, *names: str) -> Named:
        state = {name: attrgetter(name)(self.model) for name in names} or self.model.state_dict()
        return all_to_numpy(state)

    def assign(self, weights: Named) -> None:
        assign(self.model, all_to_torch(weights))

    def learning_weights(self) -> dict[str, Tensor]:
        return {name: one.detach() for name, one in learning_parameters(self).items()}

    def slopes(self, loss: Loss, rates: Sequence[float] = ()) -> list[Slope] | None:
        """With `rates`, one for each term, they are for a plain step."""
        if not any(loss):
            return []
        if not loss.mean().isfinite():
            return None
        parameters = learning_parameters(self)
        return fixed_slopes(loss, parameters, rates) if rates else sized_slopes(loss, parameters)

    def projection(self, memory: Memory) -> Projection:
        return fitted(memory, self.model).project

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

    def stand_in(self, inputs: Any) -> Any:
        """For a memory that has no old image: those of a new one, or of a scene made up from it."""
        return inputs

    def start_lesson(self, old: Self, material: Material) -> StepLoss | None:
        """The loss of each step, for a family with a `Schedule`. None if no step is needed.

        It may first move weights to where they learn best. `old` is as before the lesson.
        """

        def loss(batch: Sequence[Example]) -> Tensor:
            return torch.stack([self.loss_terms(x.inputs, x.filled).mean() for x in batch]).mean()

        return loss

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

    def file_header(self) -> dict[str, Any] | None:
        """All that `from_section` needs to build the network again. None if only code can."""
        return None

    @classmethod
    def from_section(cls, section: Section) -> Self:
        """From that header and the model's weights."""
        raise NotImplementedError

    def load_section(self, section: Section) -> None:
        try:
            self.model.load_state_dict(all_to_torch(section.tensors))
        except RuntimeError as error:
            raise InputError(
                f"damaged: its weights do not fit {self.network_summary()[0]}"
            ) from error

    def onnx_graph(self, frame_size: tuple[int, int], *, fixed: bool) -> "ModelProto":
        raise InputError(f"export {self.network_summary()[0]} with its own library")

    def learnable_graphs(self) -> "Learnable":
        raise InputError(
            "only a classifier, or a detector as `train` makes it by default, can learn in ONNX"
        )


class SolvableAdapter(Adapter, Solvable):
    @property
    def class_head(self) -> nn.Linear:
        (layer,) = self.class_layers()
        assert isinstance(layer, nn.Linear)
        return layer

    def head_names(self) -> tuple[str, str]:
        own = {*self.class_head.parameters()}
        weight, bias = (name for name, one in self.model.named_parameters() if one in own)
        return weight, bias

    @abstractmethod
    def box_features(self, inputs: Any, boxes: Sequence[Tensor]) -> Tensor: ...

    @torch.no_grad()
    def described(self, inputs: Any, boxes: Sequence[Floats]) -> Floats:
        return to_numpy(self.box_features(inputs, [to_torch(b).to(self.device) for b in boxes]))

    def correction_of(self, inputs: Any, old: Self, labels: Labels) -> Loss:
        return self.correction_loss(inputs, old, self.objects(labels))

    def correction_loss(self, inputs: Any, old: Self, objects: Objects) -> Loss:
        return Loss(None)


def learning_parameters(adapter: Adapter) -> dict[str, Tensor]:
    return {name: p for name, p in adapter.model.named_parameters() if p.requires_grad}


def signed_sum(outputs: Tensor) -> Tensor:
    return (outputs * torch.randn_like(outputs).sign()).sum()[None]


@contextmanager
def _outputs_of(layers: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda *call: outputs.append(call[2])))
        yield outputs

"""An image classifier, which learns as a detector of one object that fills the image."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

from orthokeep.errors import InputError
from orthokeep.vision.families.adapter import Detections, Loss, Objects, Solvable, Term, signed_sum

Transform = Callable[[Image.Image], Tensor]

_EVERYWHERE = (0.0, 0.0, 1e9, 1e9)  # a box, which is clipped to the image like any other


class Preparation(BaseModel, frozen=True):
    """How an image becomes the input, in timm's terms. The defaults are torchvision's."""

    input_size: tuple[Literal[3], PositiveInt, PositiveInt] = (3, 224, 224)
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)
    crop_pct: PositiveFloat = 0.875
    crop_mode: Literal["center", "squash", "border"] = "center"

    def __call__(self, image: Image.Image) -> Tensor:
        return timm.data.transforms_factory.create_transform(**dict(self))(image)


def last_linear(model: nn.Module) -> nn.Linear:
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if not layers or layers[-1].bias is None:
        raise _unsupported(model)
    return layers[-1]


def _unsupported(model: nn.Module) -> InputError:
    return InputError(
        f"{type(model).__name__} is not FCOS, RetinaNet, Faster R-CNN or a classifier that ends in "
        "one Linear layer with a bias; write an orthokeep.vision.Adapter for it"
    )


class Classifier(Solvable):
    """Only the last layer learns."""

    threshold = 0.0
    _damping = 0.3

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        transform: Transform,
        name: str | None = None,
    ) -> None:
        """`name` is the timm model's, if this is one that a model file can hold."""
        super().__init__(model, classes)
        self.transform, self.name = transform, name

    def class_layers(self) -> list[nn.Linear]:
        return [last_linear(self.model)]

    learning = class_layers

    def add_classes(self, names: Sequence[str]) -> None:
        for module in self.model.modules():
            if getattr(module, "num_classes", None) == len(self.classes):
                module.num_classes = len(self.classes) + len(names)  # type: ignore[assignment]
        super().add_classes(names)

    @torch.no_grad()
    def prepare(self, images: Tensor) -> list[Tensor]:
        """What enters the last layer."""
        pictures = map(to_pil_image, (255 * images).round().byte().cpu())
        batch = torch.stack([*map(self.transform, pictures)]).to(self.device)
        calls: list[tuple[Any, ...]] = []
        with self._naming_layer.register_forward_hook(lambda *call: calls.append(call)):
            logits = self.model(batch)
        if len(calls) != 1 or not _same(logits, calls[0][2]):
            raise _unsupported(self.model)
        return [calls[0][1][0].flatten(1)]

    def loss(self, inputs: list[Tensor], boxes: Tensor, classes: Tensor) -> tuple[None, Tensor]:
        return None, self._terms(inputs, Objects(boxes, classes)).mean()

    def detect(self, inputs: list[Tensor]) -> Detections:
        scores, classes = self._naming_layer(inputs[0]).softmax(1).max(1)
        return Detections(scores.new_tensor([_EVERYWHERE]), classes, scores)

    @property
    def _frozen_name(self) -> str:
        return f"{self.name} {self.transform!r}"

    def _terms(self, inputs: list[Tensor], objects: Objects) -> Loss:
        logits = self._naming_layer(inputs[0])
        return Loss(None, Term(F.cross_entropy(logits, objects.classes), 1, logits))

    def _probe(self, inputs: list[Tensor], objects: Objects) -> Tensor:
        return signed_sum(self._naming_layer(inputs[0]))

    def _described(
        self, inputs: list[Tensor], boxes: Sequence[Tensor], *, exactly: bool = False
    ) -> Tensor:
        return inputs[0]


def _same(output: object, logits: Tensor) -> bool:
    return isinstance(output, Tensor) and output.data_ptr() == logits.data_ptr()


def timm_classifier(
    name: str,
    classes: Sequence[str],
    *,
    download: bool,
    image_size: int | None = None,
    preparation: Preparation | None = None,
) -> Classifier:
    """Its last layer is new, and its other weights are frozen."""
    if not timm.is_model(name):
        raise InputError(f"backbone {name!r} is not a timm model, which a classifier needs")
    try:
        model = timm.create_model(name, pretrained=download, num_classes=len(classes))
    except Exception as error:  # timm and the hub's client share no base class
        raise InputError(f"backbone {name!r} cannot be loaded: {error}") from error
    preparation = preparation or preparation_of(model)
    if image_size not in (None, preparation.input_size[1]):
        if model.pretrained_cfg.get("fixed_input_size"):  # type: ignore[operator, union-attr]
            raise InputError(f"{name} takes only the image size {preparation.input_size[1]}")
        preparation = preparation.model_copy(update={"input_size": (3, image_size, image_size)})
    last_linear(model.eval().requires_grad_(False)).requires_grad_()
    return Classifier(model, classes, preparation, name)


def preparation_of(model: nn.Module) -> Preparation:
    return Preparation.model_validate(getattr(model, "pretrained_cfg", {}))

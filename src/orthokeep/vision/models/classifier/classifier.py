"""An image classifier, which learns as a detector of one object that fills the image."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import timm
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import BaseModel, Field
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image
from typing_extensions import Self

from orthokeep.arrays import all_to_numpy
from orthokeep.core.modes import unwrapped
from orthokeep.errors import InputError, about
from orthokeep.io import tensorfile
from orthokeep.vision.data.boxes import EVERYWHERE
from orthokeep.vision.models.classifier import timm_folder
from orthokeep.vision.models.classifier.export import classifier_graph, classifier_parts
from orthokeep.vision.models.classifier.preprocessing import Preprocessing, preprocessing_of
from orthokeep.vision.models.outputs import BIAS_OFFSET, output_names, reported
from orthokeep.vision.models.protocols import Exportable, LearnableExportable
from orthokeep.vision.models.pytorch.adapter import (
    FromFile,
    FromModel,
    FromSection,
    SolvableAdapter,
    load_weights,
    same_network,
)
from orthokeep.vision.models.pytorch.class_rows import grow, pooled_by_class
from orthokeep.vision.models.pytorch.tensors import Loss, Targets, Term, Transform, signed_sum
from orthokeep.vision.models.registry import register
from orthokeep.vision.models.settings import Traits

if TYPE_CHECKING:
    from onnx import ModelProto

    from orthokeep.vision.models.onnx.learnable import Learnable


class _Header(BaseModel):
    backbone: str
    classes: Annotated[list[str], Field(min_length=1)]
    preparation: Preprocessing
    mirror: bool = True


@register
class Classifier(
    SolvableAdapter, FromModel, FromFile, FromSection, Exportable, LearnableExportable
):
    """Any network that ends in one linear layer. Only that layer learns."""

    threshold = 0.0
    traits = Traits(has_boxes=False, background=0)
    file_section = "classifier"
    head_damping = 0.3
    trained_elsewhere = True

    def __init__(
        self,
        model: nn.Module,
        classes: Sequence[str],
        transform: Transform,
        name: str | None = None,
    ) -> None:
        """`name` is the timm model's, if timm builds this network from that name alone."""
        super().__init__(model, classes)
        self.transform, self.name = transform, name

    @classmethod
    def from_timm(
        cls,
        name: str,
        classes: Sequence[str],
        *,
        download: bool,
        image_size: int | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> Self:
        """Its last layer is new, and its other weights are frozen."""
        if not timm.is_model(name):
            raise InputError(f"backbone {name!r} is not a timm model, which a classifier needs")
        try:
            model: Any = timm.create_model(name, pretrained=download, num_classes=len(classes))
        except Exception as error:  # timm and the hub's client share no base class
            raise InputError(f"backbone {name!r} cannot be loaded: {error}") from error
        preprocessing = preprocessing or preprocessing_of(model)
        if image_size not in (None, side := preprocessing.input_size[1]):
            if model.pretrained_cfg.get("fixed_input_size"):
                raise InputError(f"{name} takes only the image size {side}")
            size = 3, image_size, image_size
            preprocessing = preprocessing.model_copy(update={"input_size": size})
        _last_linear(model.eval().requires_grad_(False)).requires_grad_()
        return cls(model, classes, preprocessing, name)

    def class_layers(self) -> list[nn.Linear]:
        return [_last_linear(self.model)]

    learning = class_layers

    def add_classes(self, names: Sequence[str]) -> None:
        for layer in self.class_layers():
            grow(layer, len(self.classes), len(names), bias_offset=BIAS_OFFSET)
        self.name_outputs([*self.classes, *names])

    def prepare(self, images: Tensor) -> list[Tensor]:
        return self.prepare_images([*map(to_pil_image, (255 * images).round().byte().cpu())])

    @torch.no_grad()
    def prepare_images(self, images: Sequence[Image.Image]) -> list[Tensor]:
        """What enters the last layer."""
        head = self.class_head
        batch = torch.stack([*map(self.transform, images)]).to(head.weight.device)
        calls: list[tuple[Any, ...]] = []
        with head.register_forward_hook(lambda *call: calls.append(call)):
            logits = self.model(batch)
        if len(calls) != 1 or not _same(logits, calls[0][2]):
            raise _unsupported(self.model)
        return [calls[0][1][0].flatten(1)]

    def loss(self, inputs: list[Tensor], boxes: Tensor, classes: Tensor) -> tuple[None, Tensor]:
        return None, self.loss_terms(inputs, Targets(boxes, classes)).mean()

    def detect(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        probabilities = self.class_head(inputs[0]).softmax(1)
        scores, classes = pooled_by_class(probabilities, self.classes).max(1)
        return scores.new_tensor([EVERYWHERE]), classes, scores

    @property
    def frozen_key(self) -> str:
        return f"{self.name} {self.transform!r}"

    def network_summary(self) -> tuple[str, int]:
        blank = self.transform(Image.new("RGB", (256, 256)))
        return self.name or type(self.model).__name__, max(blank.shape[1:])

    def loss_terms(self, inputs: list[Tensor], targets: Targets) -> Loss:
        logits = self.class_head(inputs[0])
        return Loss(None, Term(F.cross_entropy(logits, targets.classes), 1, logits))

    def memory_probe(self, inputs: list[Tensor], targets: Targets) -> Tensor:
        return signed_sum(self.class_head(inputs[0]))

    def box_features(self, inputs: list[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        return inputs[0]

    @classmethod
    def recognises_model(cls, model: object) -> bool:
        return isinstance(model, nn.Module)

    @classmethod
    def from_model(
        cls, model: nn.Module, classes: Sequence[str] | None, transform: Transform | None
    ) -> Self:
        model = deepcopy(unwrapped(model))
        own = getattr(model, "pretrained_cfg", {}).get("label_names") or []
        names = output_names(_last_linear(model).out_features, classes, own)
        return cls(model, names, transform or preprocessing_of(model))

    @classmethod
    def recognises_file(cls, path: Path) -> bool:
        return timm_folder.is_one(path)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        config, weights = timm_folder.read(path)
        names = config.label_names or output_names(config.num_classes, None)
        header = {"backbone": config.architecture, "classes": names}
        with about(path / timm_folder.CONFIG):
            section = tensorfile.Section(
                1, header | {"preparation": config.pretrained_cfg}, all_to_numpy(weights)
            )
            classifier = cls.from_section(section)
            config.check_arguments(classifier.model)
        return classifier

    def file_header(self) -> dict[str, Any] | None:
        name = self.name or self._timm_name()
        if name is None or not isinstance(self.transform, Preprocessing):
            return None
        return _Header(
            backbone=name,
            classes=self.classes,
            preparation=self.transform,
            mirror=bool(self.traits.mirrors),
        ).model_dump()

    def _timm_name(self) -> str | None:
        """Of a timm model that was held in Python, unless it was built with other arguments."""
        name = getattr(self.model, "pretrained_cfg", {}).get("architecture")
        if not name or not timm.is_model(name):
            return None
        with torch.random.fork_rng([]):
            stock = timm.create_model(name, num_classes=len(self.classes))
        return name if same_network(stock, self.model) else None

    @classmethod
    def from_section(cls, section: tensorfile.Section) -> Self:
        header = _Header.model_validate(section.header)
        classifier = cls.from_timm(
            header.backbone, header.classes, download=False, preprocessing=header.preparation
        )
        classifier.traits = (
            classifier.traits if header.mirror else replace(classifier.traits, mirrors=())
        )
        load_weights(classifier, section)
        return classifier

    def _preprocessing(self) -> Preprocessing:
        if not isinstance(self.transform, Preprocessing):
            raise InputError("ONNX cannot hold a transform of your own")
        return self.transform

    def learnable_graphs(self) -> "Learnable":
        from orthokeep.vision.models.onnx.learnable import (
            HEAD,  # it needs onnx
            Learnable,  # it needs onnx
        )

        frozen, head = classifier_parts(self.model, self.class_head, self._preprocessing())
        weights = dict(zip(HEAD, self.head(), strict=True))
        return Learnable.of(
            self,
            frozen,
            {"head": head},
            weights,
            self._preprocessing(),
            head_damping=self.head_damping,
        )

    def onnx_graph(self, frame_size: tuple[int, int], *, fixed: bool) -> "ModelProto":
        own = self.thresholds()
        least = [own[name] for name in reported(self.classes)]
        return classifier_graph(self.model, self._preprocessing(), self.classes, least, fixed=fixed)


def _last_linear(model: nn.Module) -> nn.Linear:
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if not layers or layers[-1].bias is None:
        raise _unsupported(model)
    return layers[-1]


def _unsupported(model: nn.Module) -> InputError:
    return InputError(
        f"{type(model).__name__} is neither a detector that orthokeep knows nor a classifier that "
        "ends in one Linear layer with a bias; write an orthokeep.vision.Adapter for it"
    )


def _same(output: object, logits: Tensor) -> bool:
    return isinstance(output, Tensor) and output.data_ptr() == logits.data_ptr()

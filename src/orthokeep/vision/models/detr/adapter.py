"""The adapter for DETR, RT-DETR and D-FINE.

The backbone, the encoder and the box heads stay frozen. The feed-forward parts of the decoder's
last layers learn, with the labelled classes' rows. In DETR, so does the projection that feeds the
encoder: no query can find an object that the encoder has taken for background.

The network keeps its size, apart from new rows.
"""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import box_convert
from torchvision.transforms.functional import to_pil_image
from typing_extensions import Self

from orthokeep.core.memory.memory import Memory, header_of, retuned
from orthokeep.core.modes import unwrapped
from orthokeep.errors import InputError
from orthokeep.vision.models.detr import folder
from orthokeep.vision.models.detr.loss import image_loss, output_probe, wanted_of
from orthokeep.vision.models.detr.network import Network, Queries
from orthokeep.vision.models.detr.original import Original
from orthokeep.vision.models.detr.real_time import RealTime
from orthokeep.vision.models.outputs import BIAS_OFFSET, library_names, output_names
from orthokeep.vision.models.protocols import NativeFormat
from orthokeep.vision.models.pytorch.adapter import EmbeddingAdapter, FromFile, FromModel
from orthokeep.vision.models.pytorch.class_rows import ClassRows
from orthokeep.vision.models.pytorch.pooling import pooled_over
from orthokeep.vision.models.pytorch.tensors import (
    Example,
    LessonData,
    Loss,
    StepLoss,
    Targets,
    Term,
    Transform,
)
from orthokeep.vision.models.registry import register
from orthokeep.vision.models.settings import Epochs, Schedule, Traits

_NETWORKS: dict[str, type[Network]] = {
    "detr": Original,
    "rt_detr": RealTime,
    "rt_detr_v2": RealTime,
    "d_fine": RealTime,
}
_UNUSED = "N/A"  # DETR's name for the numbers that COCO skips
_DAMPING = 0.02
_EPOCHS = Epochs(
    passes=40, steps=300, batch=3, rate=2e-3, class_rate=3e-3, muon=False, most_views=200
)


@register
class Detr(EmbeddingAdapter, FromModel, FromFile, NativeFormat):
    """Its `inputs` are the canvas's width and height, and then the frozen part's outputs.

    The canvas is the image with any padding, in the image's pixels. Boxes are shares of that.
    """

    model: Any
    traits = Traits(background=0)
    schedule = Schedule(epochs=_EPOCHS, damping=_DAMPING, samples=32)
    suffix = ""

    def __init__(self, model: Any, processor: Any, given: dict[str, Any] | None) -> None:
        """`given` is its config as the file had it."""
        names = [model.config.id2label.get(index) for index in range(model.config.num_labels)]
        if None in names:
            raise InputError(f"{model.name_or_path}: its id2label has no {names.index(None)}")
        super().__init__(model, _unique(names))
        self.processor, self.network = processor, _NETWORKS[model.config.model_type](model)
        self._given = given
        rows = len(self.class_layers()[0].weight) - self.network.softmax
        if rows != len(names):
            raise InputError(f"the model has {rows} classes, but its id2label names {len(names)}")

    def class_layers(self) -> list[nn.Linear]:
        return self.network.deciding_layers()

    def learning(self) -> list[nn.Module]:
        """Training the attention too finds small objects better, but forgets twice as much."""
        layers = (layer.get_submodule("mlp") for layer in self.network.learning_layers())
        return [*self.network.input_layers(), *layers, *self.class_layers()]

    def migrated(self, memory: Memory) -> Memory:
        """Release 0.1 trained the attention. Its memory lacks the input layers, so they stay."""
        if not any("attn" in name for name in header_of(memory).layers):
            return memory
        nn.ModuleList(self.network.input_layers()).requires_grad_(False)
        return retuned(memory, damping=_DAMPING)

    def real_classes(self) -> list[str]:
        return [name for name in super().real_classes() if not name.startswith(_UNUSED)]

    def add_classes(self, names: Sequence[str]) -> None:
        self.network.add_rows(len(self.classes), len(names), BIAS_OFFSET)
        config = self.model.config
        self._rename([*(config.id2label[index] for index in range(config.num_labels)), *names])
        self.classes += names

    def name_outputs(self, names: Sequence[str]) -> None:
        """An output whose name stays keeps it in the config, where it may be a repeated one."""
        stored = self.model.config.id2label
        kept = {n for n, (a, b) in enumerate(zip(names, self.classes, strict=False)) if a == b}
        self._rename(
            [stored[n] if n in kept else new for n, new in enumerate(library_names(names))]
        )
        self.classes = list(names)

    def class_rows(self) -> list[ClassRows]:
        layers = [*self.network.class_layers(), *self.network.class_embeddings()]
        return [ClassRows.by_class(layer, len(self.classes)) for layer in layers]

    def _rename(self, names: Sequence[str]) -> None:
        self.model.config.id2label = dict(enumerate(names))
        self.model.config.label2id = {name: index for index, name in enumerate(names)}

    # Detecting, with the library's own preprocessing and post-processing.

    def input_side(self, size: tuple[int, int]) -> int:
        return max(size)

    def network_summary(self) -> tuple[str, int]:
        sides = [side for side in dict(self.processor.size).values() if side]
        return type(self.model).__name__, max(sides)

    @property
    def frozen_key(self) -> str:
        padding = getattr(self.processor, "pad_size", None) if self.processor.do_pad else None
        return f"{self.model.config.model_type} {self.processor.size} {padding}"

    def prepare(self, images: Tensor) -> list[Tensor]:
        return self.prepare_images([to_pil_image((one * 255).round().byte()) for one in images])

    @torch.no_grad()
    def prepare_images(self, images: Sequence[Image.Image]) -> list[Tensor]:
        pixels = self.processor(list(images), return_tensors="pt").to(self.device)
        sizes = torch.tensor([image.size for image in images], device=self.device)
        if (mask := pixels.get("pixel_mask")) is not None:
            shown = torch.stack([mask[:, 0].sum(1), mask[:, :, 0].sum(1)], 1)
            sizes = sizes * sizes.new_tensor(mask.shape[:0:-1]) / shown
        return [sizes, *self.network.encode(pixels)]

    def detect(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        logits, boxes, *_ = self._queries(inputs)
        outputs = SimpleNamespace(logits=logits[None], pred_boxes=boxes[None])
        (found,) = self.processor.post_process_object_detection(outputs, 0, inputs[0].flip(1))
        return found["boxes"], found["labels"], found["scores"]

    def box_features(self, inputs: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        size = inputs[0][0].tolist()
        return pooled_over(self.network.maps(inputs[1:], size), size, *boxes)

    def _queries(self, inputs: Sequence[Tensor]) -> Queries:
        return self.network.decode(inputs[1:])

    # Learning.

    def loss(self, inputs: Any, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        objects = _relative(Targets(boxes, classes), inputs)
        return image_loss(self._queries(inputs), objects, softmax=self.network.softmax)

    def loss_terms(self, inputs: Any, targets: Targets) -> Loss:
        """Not in training mode, in which these models drop activations at random."""
        return Loss(*map(Term, self.loss(inputs, *targets)))

    def memory_probe(self, inputs: Any, targets: Targets) -> Tensor:
        return output_probe(self._queries(inputs), softmax=self.network.softmax)

    @torch.no_grad()
    def start_lesson(self, old: Self, data: LessonData) -> StepLoss:
        """A new class starts as the average one, or just below a "no object" that it must beat."""
        new = slice(len(old.classes), len(self.classes))
        for layer in self.class_layers():
            if self.network.softmax:
                layer.weight[new], layer.bias[new] = layer.weight[-1], layer.bias[-1] - BIAS_OFFSET
            else:
                layer.bias[new] += BIAS_OFFSET
        return partial(self._step_loss, old)

    def _step_loss(self, old: Self, batch: Sequence[Example]) -> Tensor:
        answers = self.network.decode_for_learning([one.inputs[1:] for one in batch])
        pairs = zip(batch, answers, strict=True)
        return torch.stack([self._example_loss(example, now, old) for example, now in pairs]).mean()

    def _example_loss(self, example: Example, now: Queries, old: Self) -> Tensor:
        if "old" not in example.notes:
            with torch.no_grad():
                example.notes["old"] = old._queries(example.inputs)._replace(candidates=None)
        softmax = self.network.softmax
        objects = _relative(example.objects, example.inputs)
        refuted = _relative(objects._replace(boxes=example.refuted), example.inputs).boxes
        settled = torch.cat([objects.boxes, refuted])
        wanted = wanted_of(now, example.notes["old"], example.unlabelled, settled, softmax=softmax)
        boxes, classes = image_loss(now, objects, wanted, softmax=softmax)
        return boxes + classes

    def synthetic_inputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        scene = self.network.imagined_scene(inputs[1:])
        return [inputs[0], *scene] if scene else inputs

    # Opening and saving.

    @classmethod
    def recognises_model(cls, model: object) -> bool:
        """Any model of transformers but a classifier, so that the others are refused by name."""
        kinds = type(unwrapped(model)).__mro__ if isinstance(model, nn.Module) else ()
        names = [kind.__name__ for kind in kinds]
        return "PreTrainedModel" in names and not any("Classification" in name for name in names)

    @classmethod
    def from_model(
        cls, model: Any, classes: Sequence[str] | None, transform: Transform | None
    ) -> Self:
        folder.require_transformers("the model")
        model = deepcopy(unwrapped(model))
        folder.check_task("the model", type(model).__name__, model.config.model_type, _NETWORKS)
        adapter = cls(model, *folder.beside(model))
        if classes is not None and list(classes) != adapter.classes:
            adapter._rename(output_names(len(adapter.classes), classes))
            adapter.classes = _unique(classes)
        return adapter

    @classmethod
    def recognises_file(cls, path: Path) -> bool:
        return folder.is_model_folder(path) or folder.is_hub_name(path)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        adapter = cls(*folder.read(path, _NETWORKS))
        adapter.stamp = getattr(adapter.model.config, "orthokeep", None)
        return adapter

    def check_destination(self, path: Path) -> None:
        folder.check_destination(path, _NETWORKS)

    def write_file(self, path: Path, stamp: str | None = None) -> None:
        vars(self.model.config).pop("orthokeep", None)
        self.model.config.update({"orthokeep": stamp} if stamp else {})
        folder.write(path, self.model, self.processor, self._given)


def _unique(names: Sequence[str]) -> list[str]:
    """A name that repeats gets its index, as in "N/A (12)"."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]


def _relative(objects: Targets, inputs: Sequence[Tensor]) -> Targets:
    return objects._replace(
        boxes=box_convert(objects.boxes / inputs[0].repeat(1, 2), "xyxy", "cxcywh")
    )

"""The adapter for Ultralytics' detectors."""

from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from orthokeep.arrays import Named, all_to_torch, to_numpy
from orthokeep.core.memory.memory import Memory, blank, header_of
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError
from orthokeep.vision.models import yolo_defaults
from orthokeep.vision.models.cells import CellOutputs, Grid
from orthokeep.vision.models.letterbox import Letterbox, letterbox_in
from orthokeep.vision.models.outputs import library_names, output_names
from orthokeep.vision.models.protocols import (
    Dense,
    LearnableExportable,
    NativeFormat,
    Replica,
    Resizable,
)
from orthokeep.vision.models.pytorch.adapter import (
    EmbeddingAdapter,
    FromFile,
    FromModel,
    learning_parameters,
)
from orthokeep.vision.models.pytorch.pooling import pooled
from orthokeep.vision.models.pytorch.tensors import (
    LessonData,
    StepLoss,
    Targets,
    Transform,
    signed_sum,
)
from orthokeep.vision.models.registry import ready, register
from orthokeep.vision.models.settings import Epochs, Schedule, Traits
from orthokeep.vision.models.yolo import checkpoint, lesson, merging, migration
from orthokeep.vision.models.yolo.cells import DISABLED_LOGIT, Cells
from orthokeep.vision.models.yolo.checkpoint import Network
from orthokeep.vision.models.yolo.grafting import graft, parted
from orthokeep.vision.models.yolo.layout import Maps
from orthokeep.vision.models.yolo.losses import head_loss
from orthokeep.vision.models.yolo.network import Extended
from orthokeep.vision.models.yolo.unpickling import plain, starts_like_a_pickle

if TYPE_CHECKING:
    from orthokeep.vision.models.onnx.learnable import Learnable

_EPOCHS = Epochs(passes=200, steps=240, batch=lesson.PHOTOS_IN_A_STEP, rate=3e-3, old_batch=0)
_BACKGROUND = 1e-3  # a cell's weight in the memory, where that of a sure detection is 1
_SUREST = 1 - 1e-6  # of the thresholds that can be folded


@register
class Yolo(
    EmbeddingAdapter, Dense, FromModel, FromFile, NativeFormat, Resizable, LearnableExportable
):
    """`model` is not the user's kind of object, but `network` makes one of it."""

    model: Extended
    threshold = yolo_defaults.THRESHOLD
    traits = Traits(background=0, scales_frames=True)
    schedule = Schedule(views=1, epochs=_EPOCHS, damping=0.1, samples=56)
    suffix = ".pt"

    def __init__(self, network: Network) -> None:
        super().__init__(parted(network), list(network.names.values()))
        self._last: tuple[Tensor, Maps] | None = None

    def network(self) -> Network:
        """As one ordinary Ultralytics model."""
        return graft(self.model, library_names(self.classes))

    def network_summary(self) -> tuple[str, int]:
        name = Path(self.model.original.yaml.get("yaml_file", "yolo")).stem
        return name, int(self.model.room.max())

    def set_image_size(self, side: int) -> None:
        self.model.room.copy_(torch.tensor(self.model.room_for(side)))

    # Opening and saving.

    @classmethod
    def recognises_file(cls, path: Path) -> bool:
        return path.suffix == ".pt" and starts_like_a_pickle(path)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        network, stamp = checkpoint.read(path)
        adapter = cls(network)
        adapter.stamp = stamp
        return adapter

    def write_file(self, path: Path, stamp: str | None = None) -> None:
        checkpoint.write(self.network(), path, stamp)

    @classmethod
    def recognises_model(cls, model: object) -> bool:
        return any(kind.__module__.startswith("ultralytics.") for kind in type(model).__mro__)

    @classmethod
    def from_model(
        cls, model: Any, classes: Sequence[str] | None, transform: Transform | None
    ) -> Self:
        inner = model.model if hasattr(model, "predictor") else model
        if not isinstance(inner, nn.Module):
            raise InputError(f"{inner}: is an export; give the .pt that it was made from")
        network = checkpoint.rebuilt(inner, "the model")
        stored = (getattr(model, "ckpt", None) or {}).get("train_args", {})
        network.args = plain(stored) | network.args  # A `YOLO` keeps only a few.
        names = output_names(network.nc, classes, [*network.names.values()])
        network.names = dict(enumerate(names))
        return cls(network)

    def returned_as(self, given: Any) -> Any:
        network = self.network().to(self.device)
        if not hasattr(given, "predictor"):
            return network
        wrapper = copy(given)
        wrapper._modules, wrapper.overrides = {"model": network}, dict(given.overrides)
        wrapper.predictor = wrapper.trainer = None
        wrapper.ckpt = {"model": network, "train_args": network.args}
        return wrapper

    def stored_weights(self) -> dict[str, Tensor]:
        """A student that has had no lesson is not saved."""
        taught = self.model.student.active or len(self.model.vetoes)
        return (self.model if taught else self.model.original).state_dict()

    def assign(self, weights: Named) -> None:
        if weights.keys() <= self.model.state_dict().keys():
            return super().assign(weights)
        device, original = self.device, self.model.original.cpu()
        self.model = Extended(migration.taken_back(original, all_to_torch(weights))).to(device)
        ready(self)

    def migrated(self, memory: Memory) -> Memory:
        """A branch that release 0.1 taught is now frozen, and needs no memory."""
        header = header_of(memory)
        if not any(name.startswith(migration.BRANCH) for name in header.layers):
            return memory
        own = {"damping": self.schedule.damping, "samples": self.schedule.samples}
        settings = header.settings.model_copy(update=own)
        return blank(settings, learning_parameters(self), header.tasks)

    def learnable_graphs(self) -> "Learnable":
        from orthokeep.vision.models.yolo.learnable import learnable_parts  # which needs onnx

        return learnable_parts(self, self.model)

    def stand_in_statistics(self) -> Statistics:
        from orthokeep.vision.models.yolo.learnable import stand_in_statistics

        return stand_in_statistics(self.model, len(self.classes))

    # Its classes.

    def class_layers(self) -> list[nn.Conv2d]:
        return self.model.student.class_layers()

    def _rows_of(self, output: int) -> list[Any]:
        """The layers that give this output its scores."""
        theirs = self.model.original_class_layers() if output < self.model.original.nc else []
        return theirs + (self.class_layers() if self.model.student.taught()[output] else [])

    def add_classes(self, names: Sequence[str]) -> None:
        self.model.student.add_classes(len(names))
        self.classes += names

    def name_outputs(self, names: Sequence[str]) -> None:
        self.classes = list(names)

    @torch.no_grad()
    def disable_output(self, output: int) -> None:
        for layer in self._rows_of(output):
            layer.weight[output], layer.bias[output] = 0, DISABLED_LOGIT

    @torch.no_grad()
    def set_thresholds(self, own: Mapping[str, float]) -> None:
        """They are folded into the biases, so that Ultralytics' one threshold has their effect."""
        for output, name in enumerate(library_names(self.classes)):
            scores = torch.tensor([self.threshold, own.get(name, self.threshold)])
            usual, wanted = scores.logit(1 - _SUREST).tolist()
            for layer in self._rows_of(output):
                layer.bias[output] += usual - wanted
        self.class_thresholds = {}

    # Detecting.

    @property
    def frozen_key(self) -> str:
        return f"yolo {self.model.room.tolist()} {self.model.cell}"

    def prepare(self, images: Tensor) -> list[Tensor]:
        return self.prepare_images([*(images * 255).round().byte().permute(0, 2, 3, 1).cpu()])

    def prepare_images(self, images: Sequence[Any]) -> list[Tensor]:
        arrays = [*map(np.asarray, images)]
        height, width, _ = arrays[0].shape
        letterbox = Letterbox.of(width, height, self.model.room.tolist(), self.model.cell)
        return [
            torch.from_numpy(np.stack([*map(letterbox.pixels, arrays)])),
            torch.tensor([letterbox] * len(arrays)),
        ]

    def _frozen(self, inputs: list[Tensor]) -> Maps:
        """The last are kept, since `discover` asks for an image's detections and its features."""
        if not self._last or self._last[0] is not inputs[0]:
            self._last = inputs[0], self.model.frozen(inputs[0].to(self.device))
        return self._last[1]

    def detect(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        boxes, classes, scores = self.model.detect(self._frozen(inputs))
        return letterbox_in(inputs).to_image(boxes), classes, scores

    def cells(self, inputs: list[Tensor]) -> CellOutputs:
        own, letterbox = self.model.original_cells(self._frozen(inputs)), letterbox_in(inputs)
        boxes = letterbox.to_image(own.all_boxes()[0].T)
        places = letterbox.to_image(torch.cat([own.centres, own.centres + own.strides], 1))
        strides = own.strides[:, 0] * letterbox.width / letterbox.scaled_width
        grid = Grid(to_numpy(places[:, :2]), to_numpy(strides))
        return CellOutputs([], to_numpy(boxes), to_numpy(own.logits[0].amax(1)), grid)

    def box_features(self, inputs: list[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        """The backbone's features still show what the neck has learned to ignore."""
        maps, layout = self._frozen(inputs), self.model.layout
        pairs = zip(layout.levels, layout.backbone, strict=True)
        levels = [torch.cat([maps[neck], maps[backbone]], 1) for neck, backbone in pairs]
        return pooled(levels, self.model.strides, [letterbox_in(inputs).to_input(*boxes)])

    # Learning.

    def learning(self) -> list[nn.Conv2d]:
        return self.model.student.learning()

    def fixed_classes(self) -> list[str]:
        taught = self.model.student.taught().tolist()
        return [name for name, own in zip(self.classes, taught, strict=True) if not own]

    def start_lesson(self, old: Self, data: LessonData) -> StepLoss | None:
        return lesson.start_lesson(self.model, old.model, data)

    def loss(self, inputs: list[Tensor], boxes: Tensor, classes: Tensor) -> tuple[None, Tensor]:
        """For the paper's one step for each image, in which the student learns what is labelled."""
        lesson.activate(self.model, classes.tolist())
        (taught,) = self.model.student.taught().nonzero().T
        objects = Targets(letterbox_in(inputs).to_input(boxes), torch.searchsorted(taught, classes))
        losses = [
            head_loss(cells._replace(logits=cells.logits[..., taught]), head, [objects], None)
            for head, cells in enumerate(self.model.student(self._frozen(inputs)))
        ]
        return None, torch.stack(losses).sum()

    def memory_probe(self, inputs: list[Tensor], targets: Targets) -> Tensor:
        """The student's outputs, weighted by its scores. Before any lesson, by the original's."""
        maps, student = self._frozen(inputs), self.model.student
        heads: list[Cells] = student(maps)
        scored = heads[0] if student.active else self.model.original_cells(maps)
        best = scored.logits.detach()[:, : heads[0].logits.shape[1]].amax(2, keepdim=True).sigmoid()
        outputs = [torch.cat([one.sides.flatten(2), one.logits], 2) for one in heads]
        return signed_sum(torch.cat(outputs) * (best + _BACKGROUND).sqrt())

    def merge(self, replicas: Sequence[Replica[Self]]) -> None:
        merging.merge(self.model, replicas)

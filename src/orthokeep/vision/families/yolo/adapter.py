"""The adapter for Ultralytics' detectors: a frozen network, and a branch that learns beside it."""

from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from orthokeep.errors import InputError
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.base import digest_of, output_names
from orthokeep.vision.families.pooling import pooled
from orthokeep.vision.families.pupils import Placement, Pupil
from orthokeep.vision.families.registry import register
from orthokeep.vision.families.traits import Schedule, Traits
from orthokeep.vision.families.types import Example, Objects, Transform
from orthokeep.vision.families.yolo import checkpoint, losses
from orthokeep.vision.families.yolo.branch import FLOOR
from orthokeep.vision.families.yolo.checkpoint import Network
from orthokeep.vision.families.yolo.grafting import graft, parted
from orthokeep.vision.families.yolo.network import Extended, letterbox_in
from orthokeep.vision.families.yolo.unpickling import plain, starts_like_a_pickle
from orthokeep.vision.families.yolo.widening import side_by_side
from orthokeep.vision.runtime.outputs import library_names

_DROPOUT = 0.2  # The branch would otherwise learn a hundred images by heart.


@register
class Yolo(Adapter):
    """`model` is not the user's kind of object, but `network` makes one of it."""

    model: Extended
    threshold = 0.25  # as in Ultralytics' `predict`
    traits = Traits(
        background=0,
        scales_frames=True,
        schedule=Schedule(steps=400, batch=8, rate=0.02, views=3, damping=1.0),
        saved_as=".pt",
    )

    def __init__(self, network: Network) -> None:
        super().__init__(Extended(*parted(network)), list(network.names.values()))
        self._key = f"yolo {self.model.room} {digest_of(self.model.original.state_dict()).hex()}"

    def network(self) -> Network:
        """As one ordinary Ultralytics model."""
        return graft(self.model.original, self.model.branch, library_names(self.classes))

    def network_summary(self) -> tuple[str, int]:
        return Path(self.model.original.yaml.get("yaml_file", "yolo")).stem, max(self.model.room)

    @classmethod
    def recognises_file(cls, path: Path) -> bool:
        return path.suffix == ".pt" and starts_like_a_pickle(path)

    @classmethod
    def read_file(cls, path: Path) -> Self:
        return cls(checkpoint.read(path))

    def write_file(self, path: Path) -> None:
        checkpoint.write(self.network(), path)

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

    def class_layers(self) -> list[nn.Conv2d]:
        return [outlet.scores for outlet in self.model.outlets()]

    def learning(self) -> list[nn.Module]:
        return [self.model.branch]

    def fixed_classes(self) -> list[str]:
        return self.classes[: self.model.original.nc]

    def add_classes(self, names: Sequence[str]) -> None:
        for outlet in self.model.outlets():
            outlet.add_classes(len(names))
        self.classes += names

    def name_outputs(self, names: Sequence[str]) -> None:
        self.classes = list(names)

    @torch.no_grad()
    def silence(self, output: int) -> None:
        original = self.model.original
        ends = [layers[-1] for head in checkpoint.heads(original) for layers in head.classes]
        for layer in ends if output < original.nc else self.class_layers():
            assert layer.bias is not None
            layer.weight[output], layer.bias[output] = 0, 2 * FLOOR

    def join(self, pupils: Sequence[Pupil[Self]]) -> list[Placement]:
        return side_by_side(self.model, pupils)

    def file_tensors(self) -> dict[str, Tensor]:
        """A branch that has no class yet is not saved."""
        return (self.model if self.model.added_classes else self.model.original).state_dict()

    @property
    def frozen_key(self) -> str:
        return self._key

    def prepare(self, images: Tensor) -> list[Tensor]:
        return self.model.inputs([*(images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()])

    def prepare_images(self, images: Sequence[Any]) -> list[Tensor]:
        return self.model.inputs([*map(np.asarray, images)])

    def detect(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return self.model.detect(inputs)

    def box_features(self, inputs: list[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        return pooled(inputs[:-1], self.model.strides, [letterbox_in(inputs).to_input(*boxes)])

    def loss(self, inputs: list[Tensor], boxes: Tensor, classes: Tensor) -> tuple[None, Tensor]:
        example = Example(inputs, Objects(boxes, classes), (), old_scene=False, notes={})
        return None, losses.lesson_loss(self.model, self.model, [example])

    def memory_probe(self, inputs: list[Tensor], objects: Objects) -> Tensor:
        return losses.probe(self.model, inputs, objects.boxes)

    def epoch_loss(self, batch: Sequence[Example], old: Self) -> Tensor:
        return losses.lesson_loss(self.model, old.model, batch, _DROPOUT)

"""Our detector and our classifier, as they learn in ONNX Runtime."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto
from PIL import Image
from typing_extensions import Self

from orthokeep.arrays import Floats, Named, with_zeros
from orthokeep.core.memory.memory import Memory, projected
from orthokeep.vision.families.base import (
    CORRECTION,
    HANDICAP,
    OUTPUT_RATES,
    SILENT,
    Projection,
    Slope,
    Solvable,
    WithFinder,
)
from orthokeep.vision.families.cells import STRIDES, Grid, Located
from orthokeep.vision.families.decoding import around_a_classifier, around_a_detector
from orthokeep.vision.families.exported.learnable import HEAD, Learnable, head_inputs
from orthokeep.vision.families.exported.sessions import Session
from orthokeep.vision.families.onnx_graphs import floats, with_classes, with_metadata
from orthokeep.vision.families.preparation import Preparation
from orthokeep.vision.families.pupils import Pupil
from orthokeep.vision.families.traits import ONNX, Traits
from orthokeep.vision.runtime.detections import EVERYWHERE, Detections, Labels, as_boxes
from orthokeep.vision.runtime.outputs import class_ids, is_spare

_NEVER = 2.0  # a threshold that no score reaches


def adapter_of(parts: Learnable) -> "Exported":
    return (ExportedClassifier if parts.metadata.preparation else ExportedDetector)(parts)


class Exported(Solvable):
    """The weights that learn are arrays, which are fed to the graphs. Copies share all else."""

    def __init__(self, parts: Learnable) -> None:
        about, metadata = parts.about, parts.metadata
        self.parts, self._weights, self.classes = parts, parts.weights, list(about.outputs)
        self.threshold, self.own_thresholds = metadata.threshold, metadata.thresholds
        self.head_damping, self.stamp = about.head_damping, metadata.stamp
        self.traits = replace(self.traits, mirrors=about.mirrors, zoom=about.zoom)
        self._frozen = Session(parts.frozen, None)
        self._graphs = {name: Session(graph) for name, graph in about.graphs.items()}

    @abstractmethod
    def fitted(self, image: Image.Image) -> Image.Image:
        """What the frozen network is shown of a picture."""

    @abstractmethod
    def _surrounded(self, network: ModelProto) -> ModelProto: ...

    def copy(self) -> Self:
        other = copy(self)
        other.classes = list(self.classes)
        other.assign(self._weights)
        return other

    @property
    def device(self) -> str | None:
        return self._frozen.device

    def move_to(self, device: str | None) -> None:
        if device != self.device:
            self._frozen = Session(self.parts.frozen, device)

    def pixels(self, image: Image.Image) -> Floats:
        planes = np.asarray(self.fitted(image)).transpose(2, 0, 1)
        return np.divide(planes[None], 255, dtype=np.float32, order="C")

    def prepare_images(self, images: Sequence[Image.Image]) -> list[Floats]:
        each = [self._frozen({"pixels": self.pixels(image)}) for image in images]
        return each[0] if len(each) == 1 else [*map(np.concatenate, zip(*each, strict=True))]

    def rest(self) -> None:
        self._frozen.close()

    @property
    def frozen_key(self) -> str:
        return self.parts.about.digest

    def network_summary(self) -> tuple[str, int]:
        return self.parts.about.network, self.parts.metadata.side

    def _run(self, graph: str, inputs: Sequence[Floats], more: Named) -> list[Any]:
        return self._graphs[graph](dict(zip(self.parts.about.maps, inputs, strict=True)) | more)

    def weights(self, *names: str) -> Named:
        return {name: self._weights[name] for name in names or sorted(self._weights)}

    def assign(self, weights: Named) -> None:
        self._weights = self._weights | {k: np.array(w, np.float32) for k, w in weights.items()}

    def learning_weights(self) -> Named:
        """The class head is always solved."""
        return {name: one for name, one in self._weights.items() if name.startswith(CORRECTION)}

    def head_names(self) -> tuple[str, str]:
        return HEAD

    def add_classes(self, names: Sequence[str]) -> None:
        self.set_head(self.head().grown(len(names), HANDICAP))
        self.classes += names

    def silence(self, output: int) -> None:
        head = self.head().grown(0)
        head.weight[output], head.bias[output] = 0, SILENT
        self.set_head(head)

    def join(self, pupils: Sequence[Pupil[Self]]) -> None:
        for name, start in self.learning_weights().items():
            changes = (one.share * (one.adapter._weights[name] - start) for one in pupils)
            self.assign({name: sum(changes, start)})

    def correction_of(self, inputs: Any, old: Self, labels: Labels) -> list[Slope]:
        return []

    def slopes(self, loss: list[Slope]) -> list[Slope] | None:
        """Its losses come as slopes already."""
        return loss if all(np.isfinite(one.fall or 0) for one in loss) else None

    def projection(self, memory: Memory) -> Projection:
        return partial(projected, memory)

    def graph(self) -> ModelProto:
        """As a plain model, which any program can run."""
        network = self.parts.joined(self.weights(), self.classes)
        return with_classes(self._surrounded(network), self)

    def write_file(self, path: Path, stamp: str | None = None) -> None:
        self.rest()
        path.write_bytes(with_metadata(self.graph(), stamp=stamp).SerializeToString())


class ExportedDetector(WithFinder, Exported):
    traits = Traits(background=0, stride=STRIDES[-1], batch=1, saved_as=ONNX)

    def fitted(self, image: Image.Image) -> Image.Image:
        return image

    def input_side(self, size: tuple[int, int]) -> int:
        return self.parts.metadata.image_size

    def detections(self, inputs: Sequence[Floats]) -> Detections:
        return Detections(*self._run("head", inputs, head_inputs(self._weights, self.classes)))

    def described(self, inputs: Sequence[Floats], boxes: Sequence[Floats]) -> Floats:
        rows = []
        for n, own in enumerate(boxes):
            maps, some = [one[n : n + 1] for one in inputs], with_zeros(own, 1, 0)  # never none
            rows.append(self._run("described", maps, {"boxes": some})[0][:-1])
        return np.concatenate(rows)

    def cells(self, inputs: Sequence[Floats]) -> Located:
        *features, boxes, logits, centres, strides = self._run("cells", inputs, self._weights)
        return Located(features, boxes, logits, Grid(centres, strides))

    def correction_of(self, inputs: Any, old: Self, labels: Labels) -> list[Slope]:
        """The layer is linear, so its gradient is its inputs times the exported `deltas`."""
        own = labels.classes < self.trained
        if not own.any():
            return []
        cells = self.cells(inputs)
        feeds = {"boxes": cells.boxes, "logits": cells.logits, **cells.grid._asdict()}
        feeds |= {
            "before": old.cells(inputs).logits,
            "threshold": np.array([old.threshold], np.float32),
        }
        feeds |= {"labels": with_zeros(labels.boxes, 1, 0), "own": with_zeros(own, 1)}
        feeds["complete"] = np.array([False])  # which the graphs of release 0.1 ask for
        (deltas,) = self._graphs["deltas"](feeds)
        gradients = {
            f"{CORRECTION}.weight": deltas[None] @ np.concatenate(cells.features),
            f"{CORRECTION}.bias": deltas.sum(keepdims=True),
        }
        return [Slope(gradients, OUTPUT_RATES[0] * float(deltas @ deltas))]

    def _surrounded(self, network: ModelProto) -> ModelProto:
        own, size = self.thresholds(), self.parts.metadata.image_size
        ranking = f"""
            class_ids = Constant<value_ints={class_ids(self.classes).tolist()}>()
            ranked_classes = Gather(class_ids, ranked_outputs)
            thresholds = Constant<value_floats={floats([*own.values(), _NEVER])}>()
            own_thresholds = Gather(thresholds, ranked_classes)
            passes = GreaterOrEqual(ordered, own_thresholds)
        """  # A removed class has the id −1, which picks the last threshold.
        graph = around_a_detector(network, size, ranking, [*own])
        return with_metadata(graph, threshold=self.threshold, image_size=size)


class ExportedClassifier(Exported):
    traits = Traits(has_boxes=False, background=0, batch=1, saved_as=ONNX)
    trained_elsewhere = True

    @property
    def _preparation(self) -> Preparation:
        assert self.parts.metadata.preparation
        return self.parts.metadata.preparation

    def fitted(self, image: Image.Image) -> Image.Image:
        return self._preparation.cropped(image)

    def detections(self, inputs: Sequence[Floats]) -> Detections:
        (pooled,) = self._run("head", inputs, head_inputs(self._weights, self.classes))
        return Detections(as_boxes(EVERYWHERE), pooled.argmax(1), pooled.max(1))

    def described(self, inputs: Sequence[Floats], boxes: Sequence[Floats]) -> Floats:
        return inputs[0]

    def _surrounded(self, network: ModelProto) -> ModelProto:
        own, shown = (
            self.thresholds(),
            [n for n, one in enumerate(self.classes) if not is_spare(one)],
        )
        first = f"""
            reported = Constant<value_ints={shown}>()
            probabilities = Gather<axis=1>(pooled, reported)
        """
        graph = around_a_classifier(
            network, self._preparation, [*own], [*own.values()], first=first
        )
        return with_metadata(graph, preparation=self._preparation.model_dump())

"""Our detector and our classifier, as they learn in ONNX Runtime."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from onnx import ModelProto
from PIL import Image
from typing_extensions import Self

from orthokeep.arrays import Floats, Named, with_zeros
from orthokeep.vision.data.boxes import EVERYWHERE, Detections, as_boxes
from orthokeep.vision.models.cells import DENSE_HEAD, STRIDES, CellOutputs, Grid
from orthokeep.vision.models.onnx import ONNX
from orthokeep.vision.models.onnx.decoding import around_a_classifier, around_a_detector
from orthokeep.vision.models.onnx.graphs import floats, with_classes, with_metadata
from orthokeep.vision.models.onnx.learnable import HEAD, Learnable
from orthokeep.vision.models.onnx.preparation import Preparation
from orthokeep.vision.models.onnx.sessions import Session, planes_of
from orthokeep.vision.models.outputs import (
    BIAS_OFFSET,
    DISABLED_LOGIT,
    class_ids,
    is_spare,
    pooling_matrix,
)
from orthokeep.vision.models.protocols import DenseSolvable, NativeFormat, Replica, Solvable
from orthokeep.vision.models.settings import Traits

_NEVER = 2.0  # a threshold that no score reaches


class Exported(Solvable, NativeFormat):
    """The weights that learn are arrays, which are fed to the graphs. Copies share all else."""

    suffix, batch_size = ONNX, 1
    keeps_ram: ClassVar[bool] = False  # between frames, for speed

    def __init__(self, parts: Learnable) -> None:
        about, metadata = parts.about, parts.metadata
        self.parts, self._weights, self.classes = parts, parts.weights, list(about.outputs)
        self.threshold, self.class_thresholds = metadata.threshold, metadata.thresholds
        self.head_damping, self.stamp = about.head_damping, metadata.stamp
        self.traits = replace(self.traits, mirrors=about.mirrors, zoom=about.zoom)
        self._frozen = Session(parts.frozen, None, keeps_ram=self.keeps_ram)
        self._graphs = {
            name: Session(graph, keeps_ram=self.keeps_ram and name == "head")
            for name, graph in about.graphs.items()
        }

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
        self._frozen = self._frozen.on(device)

    def pixels(self, image: Image.Image) -> Floats:
        """What the frozen network is shown of a picture."""
        return planes_of(np.asarray(image))

    def prepare_images(self, images: Sequence[Image.Image]) -> list[Floats]:
        each = [self._frozen({"pixels": self.pixels(image)}) for image in images]
        return each[0] if len(each) == 1 else [*map(np.concatenate, zip(*each, strict=True))]

    def release(self) -> None:
        for session in (self._frozen, *self._graphs.values()):
            session.close()

    def spare_ram(self) -> None:
        self.parts.frozen.to_disk()
        self.traits = replace(self.traits, decodes_whole=False)

    @property
    def frozen_key(self) -> str:
        return self.parts.about.digest

    def network_summary(self) -> tuple[str, int]:
        return self.parts.about.network, self.parts.metadata.side

    def _run(self, graph: str, inputs: Sequence[Floats], more: Named) -> list[Any]:
        return self._graphs[graph](dict(zip(self.parts.about.maps, inputs, strict=True)) | more)

    def embeddings(self, inputs: Sequence[Floats], boxes: Sequence[Floats]) -> Floats:
        rows = []
        for n, own in enumerate(boxes):
            maps, some = [one[n : n + 1] for one in inputs], with_zeros(own, 1, 0)  # never none
            rows.append(self._run("described", maps, {"boxes": some})[0][:-1])
        return np.concatenate(rows)

    def head_inputs(self) -> Named:
        """What the graph `head` takes beside the maps."""
        return self._weights | {"pooling": pooling_matrix(self.classes)}

    def weights(self, *names: str) -> Named:
        return {name: self._weights[name] for name in names or sorted(self._weights)}

    def assign(self, weights: Named) -> None:
        self._weights = self._weights | {k: np.array(w, np.float32) for k, w in weights.items()}

    def head_names(self) -> tuple[str, str]:
        return HEAD

    def add_classes(self, names: Sequence[str]) -> None:
        self.set_head(self.head().grown(len(names), BIAS_OFFSET))
        self.classes += names

    def disable_output(self, output: int) -> None:
        head = self.head().grown(0)
        head.weight[output], head.bias[output] = 0, DISABLED_LOGIT
        self.set_head(head)

    def merge(self, replicas: Sequence[Replica[Self]]) -> None:
        """Its heads are solved again, and nothing else has changed."""

    def serialised(self, **metadata: object) -> list[bytes]:
        """In pieces, as a plain model which any program can run."""
        network = self.parts.joined(self.weights(), self.head_inputs(), self.classes)
        graph = with_metadata(with_classes(self._surrounded(network), self), **metadata)
        return self.parts.frozen.pieces(graph)

    def write_file(self, path: Path, stamp: str | None = None) -> None:
        with path.open("wb") as file:
            file.writelines(self.serialised(stamp=stamp))


class ExportedDetector(DenseSolvable, Exported):
    traits = Traits(background=0, stride=STRIDES[-1])

    def input_side(self, size: tuple[int, int]) -> int:
        return self.parts.metadata.image_size

    def detections(self, inputs: Sequence[Floats]) -> Detections:
        boxes, classes, scores = self._run("head", inputs, self.head_inputs())
        return Detections(boxes, classes, scores)

    def head_inputs(self) -> Named:
        """The graph needs a dense head of at least one row. An unsolved one changes nothing."""
        rows = self.dense_head()
        rows = rows if len(rows.objects) else rows.grown(1)
        return super().head_inputs() | dict(zip(DENSE_HEAD, rows, strict=True))

    def cells(self, inputs: Sequence[Floats]) -> CellOutputs:
        *features, boxes, logits, centres, strides = self._run("cells", inputs, self._weights)
        return CellOutputs(features, boxes, logits, Grid(centres, strides))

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
    traits = Traits(has_boxes=False, background=0)
    trained_elsewhere = True

    @property
    def _preparation(self) -> Preparation:
        assert self.parts.metadata.preparation
        return self.parts.metadata.preparation

    def pixels(self, image: Image.Image) -> Floats:
        return super().pixels(self._preparation.cropped(image))

    def detections(self, inputs: Sequence[Floats]) -> Detections:
        (pooled,) = self._run("head", inputs, self.head_inputs())
        return Detections(as_boxes(EVERYWHERE), pooled.argmax(1), pooled.max(1))

    def embeddings(self, inputs: Sequence[Floats], boxes: Sequence[Floats]) -> Floats:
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

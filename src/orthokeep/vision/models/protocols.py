"""What a family of models can do. Each implements `Predictor`, and the others that it has.

| protocol | a model that | families |
| --- | --- | --- |
| `Predictor` | detects or classifies | all |
| `Embedder` | gives an embedding for any box | all but a plain export and a user's adapter |
| `Dense` | gives a box at every cell | our default detector, YOLOs |
| `Editable` | has weights and classes that may change | all but a plain export |
| `Solvable` | learns by solving its class head | our detectors, classifiers, learnable exports |
| `DenseSolvable` | solves a dense head for added classes too | our default detector, ONNX YOLOs |
| `Steppable` | learns by gradient steps | all in PyTorch |
| `NativeFormat` | is saved in its library's own format | YOLO, DETR, learnable exports |
| `Exportable` | can be written as ONNX | our detectors and classifiers |
| `LearnableExportable` | can learn as ONNX too | our default detector, classifiers, YOLO |
| `Resizable` | can change its input size | YOLO |

Arrays cross these in numpy, so that the commands run without torch. The exceptions are `Steppable`,
and `inputs`, which only the family that made them looks into.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from typing_extensions import Self

from orthokeep.arrays import Array, Floats, Named
from orthokeep.core.memory.memory import Memory
from orthokeep.core.memory.statistics import Head, RunningStatistics, Statistics
from orthokeep.errors import InputError
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.models.cells import DENSE_HEAD, CellOutputs, DenseHead, DenseSettings
from orthokeep.vision.models.outputs import reported
from orthokeep.vision.models.settings import Schedule, Traits

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import Tensor, nn

    from orthokeep.vision.models.onnx.learnable import Learnable
    from orthokeep.vision.models.pytorch.class_rows import ClassLayer, ClassRows
    from orthokeep.vision.models.pytorch.tensors import LessonData, Loss, StepLoss, Targets

LONGEST_SIDE = 2048  # an image is scaled down to this before a model scales it its own way

Family = TypeVar("Family", covariant=True)


class Predictor(ABC):
    classes: list[str]  # a name for each output
    threshold: float = 0.5
    class_thresholds: Mapping[str, float] = MappingProxyType({})  # of those that have their own
    traits: Traits = Traits()
    lacking: ClassVar[str]  # what to say of a model that does not have a protocol

    @classmethod
    def of(cls, model: Predictor) -> Self:
        """The model as one that has this protocol."""
        if not isinstance(model, cls):
            raise InputError(
                cls.lacking.format(model.network_summary()[0], kind=type(model).__name__)
            )
        return model

    @abstractmethod
    def network_summary(self) -> tuple[str, int]:
        """The network's name, and the longer side of its input."""

    @abstractmethod
    def copy(self) -> Self:
        """One that can change by itself."""

    @property
    @abstractmethod
    def device(self) -> Any:
        """As text, it is a name for `move_to`."""

    @abstractmethod
    def move_to(self, device: str | None) -> None:
        """Or to the best one that works."""

    def spare_ram(self) -> None:  # noqa: B027
        """It was opened only for a lesson, in which it may trade speed for RAM from now on."""

    def input_side(self, size: tuple[int, int]) -> int:
        """The longer side to which an image of this width and height is scaled."""
        return min(max(size), LONGEST_SIDE)

    @abstractmethod
    def prepare_images(self, images: Sequence[Image.Image]) -> Any:
        """The `inputs` for pictures of one size."""

    @property
    def frozen_key(self) -> str | None:
        """Names what the `inputs` are, if they are a list of arrays which no lesson changes."""
        return None

    def inputs_from(self, cached: Sequence[NDArray[Any]]) -> list[Array]:
        """Such `inputs` again, from copies in numpy of any precision."""
        return [one.astype(np.float32, copy=False) for one in cached]

    @abstractmethod
    def detections(self, inputs: Any) -> Detections:
        """In one image, before any threshold."""

    def thresholds(self) -> dict[str, float]:
        """For each class."""
        return dict.fromkeys(reported(self.classes), self.threshold) | dict(self.class_thresholds)

    def output_thresholds(self) -> Floats:
        least = [self.class_thresholds.get(name, self.threshold) for name in self.classes]
        return np.array(least, np.float32)

    def confident(self, found: Detections) -> Detections:
        """Those that reach their class's threshold."""
        return found.above(self.output_thresholds()[found.classes])

    def real_classes(self) -> list[str]:
        """Without the outputs that stand for no kind of object, which messages leave out."""
        return reported(self.classes[self.traits.background :])


class Embedder(Predictor):
    lacking = "{kind} has no features by which to compare objects; an export needs --learnable"

    @abstractmethod
    def embeddings(self, inputs: Any, boxes: Sequence[Floats]) -> Floats:
        """A row for each box of each image. Only a `Solvable` is given several images."""


class Dense(Predictor):
    @abstractmethod
    def cells(self, inputs: Any) -> CellOutputs:
        """What the frozen layers make of one image. Only a `DenseSolvable` needs the features."""


class Resizable(Predictor):
    lacking = "only the image size of a YOLO's .pt can be changed, and {} is none"

    @abstractmethod
    def set_image_size(self, side: int) -> None:
        """The longer side of its input, from now on."""


@dataclass(frozen=True)
class Replica(Generic[Family]):
    """A copy of a base model that has had lessons, and is to be merged."""

    adapter: Family
    memory: Memory
    known: int  # how many outputs the base has, which are its first
    outputs: list[int]  # where each of its own lies in the merged model
    share: float  # of its change in the weights that all classes use


class Editable(Predictor):
    lacking = "this ONNX model cannot change, since it was exported without --learnable"

    @abstractmethod
    def weights(self, *names: str) -> Named:
        """By default, all that a lesson or an edit may change. They are only to be read."""

    def stored_weights(self) -> Mapping[str, Array]:
        """As its file has them."""
        return self.weights()

    @abstractmethod
    def assign(self, weights: Named) -> None:
        """Take copies of some weights, whose shapes may differ from the present ones."""

    @abstractmethod
    def add_classes(self, names: Sequence[str]) -> None:
        """Give each an output that starts below the average class, and so wins nowhere."""

    def name_outputs(self, names: Sequence[str]) -> None:
        """Its weights already have a row for each."""
        self.classes = list(names)

    @abstractmethod
    def disable_output(self, output: int) -> None:
        """Make the network never choose it."""

    def set_thresholds(self, own: Mapping[str, float]) -> None:
        """For the classes that are to have one of their own."""
        self.class_thresholds = dict(own)

    @abstractmethod
    def merge(self, replicas: Sequence[Replica[Self]]) -> None:
        """Take on what they have learned. It already has outputs for their classes."""

    def migrated(self, memory: Memory) -> Memory:
        """From the memory in its file, which an earlier release may have made for other layers."""
        return memory


class Solvable(Editable, Embedder):
    """It classifies a box's embedding with one linear layer, which class statistics can solve."""

    lacking = "{} has no class head that can be solved"
    head_damping: float = 0.1  # of the solution; see `RunningStatistics.solved`
    trained_elsewhere: ClassVar[bool] = False  # so its rows may know more than a few labels do
    names_every_object: ClassVar[bool] = True  # or else that layer only overrules a frozen one
    batch_size: ClassVar[int] = 32  # views of an image that go through the network together

    @abstractmethod
    def head_names(self) -> tuple[str, str]:
        """Of that layer's weight and bias."""

    def head(self) -> Head:
        return Head(*self.weights(*self.head_names()).values())

    def set_head(self, head: Head) -> None:
        whole = head.widened(self.head().weight.shape[1])
        self.assign(dict(zip(self.head_names(), whole, strict=True)))

    def solve_head(self, running: RunningStatistics) -> None:
        self.set_head(running.solved(self.head_damping))

    def examples(self, inputs: Any, labels: Detections, pseudo_labelled: Detections) -> Detections:
        """The boxes of a new image that join the class statistics."""
        return labels

    def add_correction(self, name: str, said: int, *, absent: bool) -> None:
        """A spare output, for objects that the output `said` should not have.

        If that class is `absent`, none of its detections in such a scene is right.
        """
        self.add_classes([name])

    def useful_features(self, across: float) -> int:
        """How many of that layer's inputs tell of objects that are so many pixels across."""
        return self.head().weight.shape[1]

    def release(self) -> None:
        """No image follows for a while, so it may give up RAM that it can get again."""


def names_every_object(model: Predictor) -> bool:
    return isinstance(model, Solvable) and model.names_every_object


class DenseSolvable(Solvable, Dense):
    """A detector with a `DenseHead`. It comes first among a family's bases."""

    dense_settings: ClassVar[DenseSettings] = DenseSettings()

    def dense_head(self) -> DenseHead:
        return DenseHead(*self.weights(*DENSE_HEAD).values())

    def set_dense_head(self, rows: DenseHead) -> None:
        self.assign(dict(zip(DENSE_HEAD, rows, strict=True)))

    @property
    def trained(self) -> int:
        """How many of its classes, the first ones, have no row in the dense head."""
        return len(self.classes) - len(self.dense_head().objects)

    def add_classes(self, names: Sequence[str]) -> None:
        super().add_classes(names)  # type: ignore[safe-super]
        self.set_dense_head(self.dense_head().grown(len(names)))

    def disable_output(self, output: int) -> None:
        super().disable_output(output)  # type: ignore[safe-super]
        if output >= self.trained:
            self.set_dense_head(self.dense_head().cleared(output - self.trained))

    def merge(self, replicas: Sequence[Replica[Self]]) -> None:
        trained, theirs = self.trained, [one.adapter.dense_head() for one in replicas]
        rows = [[output - trained for output in one.outputs[trained:]] for one in replicas]
        self.set_dense_head(self.dense_head().merged(theirs, rows))
        super().merge(replicas)  # type: ignore[safe-super]


class Steppable(Editable):
    """A model in PyTorch. `Adapter` gives defaults for most of this."""

    lacking = "this needs the model in PyTorch, and not its ONNX export"
    model: nn.Module  # whose parameters with gradients are those that learn
    schedule: Schedule = Schedule()

    @abstractmethod
    def class_layers(self) -> Sequence[ClassLayer]:
        """The layers that give class scores: a row for each class, for each anchor in turn."""

    @abstractmethod
    def class_rows(self) -> list[ClassRows]:
        """All the layers that grow with the classes."""

    def fixed_classes(self) -> list[str]:
        """Those whose scores do not depend on the weights that learn."""
        return []

    @abstractmethod
    def loss_terms(self, inputs: Any, targets: Targets) -> Loss:
        """For one image. A family that knows its outputs adds them to each term."""

    @abstractmethod
    def start_lesson(self, old: Self, data: LessonData) -> StepLoss | None:
        """The loss of each step, for a schedule with epochs. None if no step is needed.

        It may first move weights to where they learn best. `old` is as before the lesson.
        """

    @abstractmethod
    def memory_probe(self, inputs: Any, targets: Targets) -> Tensor:
        """For one image, a sum with random signs of the outputs that must not move.

        The memory is made of its gradients. Unlike the loss's gradient, they do not vanish on the
        images that the model gets right, which are the ones to keep. Each output is weighted by the
        root of the loss's curvature in it.
        """

    def synthetic_inputs(self, inputs: Any) -> Any:
        """For a memory that has no old image: those of a new one, or of a scene made up from it."""
        return inputs


class NativeFormat(Editable):
    """Our state then goes into a side file. Any other model goes into our own file."""

    suffix: ClassVar[str]  # of its file, or empty for a folder
    shares_its_stem: ClassVar[bool] = False  # with the model that it came from, as best.onnx does
    stamp: str | None = None  # what `write_file` was given, if it was read from such a file

    @abstractmethod
    def write_file(self, path: Path, stamp: str | None = None) -> None: ...

    def check_destination(self, path: Path) -> None:
        """Refuse a place that `write_file` must not fill."""


class Exportable(Steppable):
    lacking = "export {} with its own library, or if it is a YOLO, with --learnable"

    @abstractmethod
    def onnx_graph(self, frame_size: tuple[int, int], *, fixed: bool) -> ModelProto: ...


class LearnableExportable(Steppable):
    lacking = (
        "only a YOLO, a classifier, or a detector as `train` makes it by default, can learn in ONNX"
    )

    @abstractmethod
    def learnable_graphs(self) -> Learnable: ...

    def stand_in_statistics(self) -> Statistics | None:
        """For that export, if the model itself does not learn from class statistics."""
        return None

"""The one seam between a family of models and the commands, which all families share.

Whatever crosses it is in numpy, so that the commands run without torch. The exception is `inputs`,
which only the family that made them looks into.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha256
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from typing_extensions import Self

from orthokeep.arrays import Array, Floats, Named, to_numpy
from orthokeep.core.memory.memory import Memory
from orthokeep.core.memory.statistics import Head
from orthokeep.errors import InputError
from orthokeep.vision.families.cells import Located
from orthokeep.vision.families.finder import Finder
from orthokeep.vision.families.pupils import Pupil
from orthokeep.vision.families.traits import Traits
from orthokeep.vision.runtime.detections import Detections, Labels
from orthokeep.vision.runtime.outputs import reported

if TYPE_CHECKING:
    from orthokeep.vision.families.adapter import Adapter

HANDICAP = 4.0  # how far a new class's logit starts below the average class's
SILENT = -1000.0  # the logit of an output that is never to be chosen
LONGEST_SIDE = 2048  # an image is scaled down to this before a model scales it its own way
OUTPUT_RATES = (0.1, 4.0)  # of a step, for localisation and for classification; see lesson/steps.py
CORRECTION = "correction"  # the layer of a detector with a finder that takes steps

Gradients = dict[str, Array]
Projection = Callable[[Gradients], Gradients]


class Slope(NamedTuple):
    """Of one term of a loss."""

    gradients: Gradients
    fall: float | None  # by which a step should lower the term; None for the gradient as it is


class BaseAdapter(ABC):
    """What the commands ask of a model, be it in PyTorch or in ONNX."""

    classes: list[str]
    threshold: float = 0.5
    own_thresholds: Mapping[str, float] = MappingProxyType({})  # of the classes that have one
    traits: Traits = Traits()
    stamp: str | None = None  # what `write_file` was given, if it was read from such a file

    def differentiable(self) -> "Adapter | None":
        """Itself, if it is in PyTorch."""
        return None

    def in_torch(self) -> "Adapter":
        """Itself, for work that takes gradients through its network."""
        if not (adapter := self.differentiable()):
            raise InputError("this needs the model in PyTorch, and not its ONNX export")
        return adapter

    def solvable(self) -> "Solvable | None":
        """Itself, if its class head can be solved from class statistics."""
        return None

    @abstractmethod
    def copy(self) -> Self:
        """One that can learn by itself."""

    @property
    @abstractmethod
    def device(self) -> Any:
        """As text, it is a name for `move_to`."""

    @abstractmethod
    def move_to(self, device: str | None) -> None:
        """Or to the best one that works."""

    # What it reports.

    @abstractmethod
    def detections(self, inputs: Any) -> Detections:
        """In one image, before any threshold."""

    def appearance(self, inputs: Any, boxes: Floats) -> Floats:
        """Features of these boxes in one image, in which like objects lie close together."""
        raise InputError("this export has no features to compare; export it with --learnable")

    def thresholds(self) -> dict[str, float]:
        """For each class."""
        return dict.fromkeys(reported(self.classes), self.threshold) | dict(self.own_thresholds)

    def set_thresholds(self, own: Mapping[str, float]) -> None:
        """For the classes that are to have one of their own."""
        self.own_thresholds = dict(own)

    def confident(self, found: Detections) -> Detections:
        """Those that reach their class's threshold."""
        return found.above(self.least_scores()[found.classes])

    def least_scores(self) -> Floats:
        """The threshold of each output."""
        least = [self.own_thresholds.get(name, self.threshold) for name in self.classes]
        return np.array(least, np.float32)

    def real_classes(self) -> list[str]:
        """Without the outputs that stand for no kind of object, which messages leave out."""
        return reported(self.classes[self.traits.background :])

    def fixed_classes(self) -> list[str]:
        """Those whose scores do not depend on the weights that take steps."""
        return []

    def steps_can_harm(self) -> bool:
        return self.fixed_classes() != self.classes

    def name_outputs(self, names: Sequence[str]) -> None:
        """Its weights already have a row for each."""
        self.classes = list(names)

    # What input it takes.

    def input_side(self, size: tuple[int, int]) -> int:
        """The longer side to which an image of this width and height is scaled."""
        return min(max(size), LONGEST_SIDE)

    def set_image_size(self, side: int) -> None:
        """The longer side of its input, from now on."""
        raise InputError(
            f"only a YOLO's image size can be changed, and {self.network_summary()[0]} is none"
        )

    @abstractmethod
    def prepare_images(self, images: Sequence[Image.Image]) -> Any:
        """The `inputs` for pictures of one size."""

    @property
    def frozen_key(self) -> str | None:
        """Names what the `inputs` are, if they are a list of arrays which no lesson changes."""
        return None

    def exactly(self) -> AbstractContextManager[object]:
        """Within it, `inputs` are in full precision, and are not for taking gradients."""
        return nullcontext()

    def roughly(self) -> AbstractContextManager[object]:
        """Within it, `inputs` may be off by about a hundredth, where that is faster."""
        return nullcontext()

    def rest(self) -> None:  # noqa: B027
        """No image follows for a while, so it may give up RAM that it can get again."""

    def packed(self, inputs: Sequence[Array], dtype: str) -> list[NDArray[Any]]:
        """A copy to keep, with its fractions in that precision."""
        return [one.astype(dtype) for one in inputs]

    def unpacked(self, kept: Sequence[NDArray[Any]]) -> list[Array]:
        return [one.astype(np.float32, copy=False) for one in kept]

    @abstractmethod
    def network_summary(self) -> tuple[str, int]:
        """The network's name and the longer side of its input, for `inspect`."""

    # Its weights, and how it learns. One that cannot change refuses in `check_destination`.

    def weights(self, *names: str) -> Named:
        """By default, all that a lesson or an edit may change. They are only to be read."""
        raise NotImplementedError

    def assign(self, weights: Named) -> None:
        """Take copies of some weights, whose shapes may differ from the present ones."""
        raise NotImplementedError

    def learning_weights(self) -> dict[str, Array]:
        """Those that steps may change in place, in its own library's arrays."""
        raise NotImplementedError

    def add_classes(self, names: Sequence[str]) -> None:
        """Give each an output that starts below the average class, and so wins nowhere."""
        raise NotImplementedError

    def silence(self, output: int) -> None:
        """Make the network never choose this output."""
        raise NotImplementedError

    def join(self, pupils: Sequence[Pupil[Self]]) -> None:
        """Take on what its pupils have learned. It already has outputs for their classes."""
        raise NotImplementedError

    def slopes(self, loss: Any) -> list[Slope] | None:
        """Of a loss that it gave. None if that is not finite."""
        raise NotImplementedError

    def projection(self, memory: Memory) -> Projection:
        raise NotImplementedError

    # How it is saved.

    def migrated(self, memory: Memory) -> Memory:
        """From the memory in its file, which an earlier release may have made for other layers."""
        return memory

    def write_file(self, path: Path, stamp: str | None = None) -> None:
        """In its library's own format, for a family whose traits name one."""
        raise NotImplementedError

    def check_destination(self, path: Path) -> None:  # noqa: B027
        """Refuse a place that `write_file` must not fill."""

    def file_tensors(self) -> Mapping[str, Array]:
        return self.weights()


class Solvable(BaseAdapter):
    """A model that classifies with one linear layer, which class statistics can solve."""

    head_damping: float = 0.1  # of the solution; see `Tally.solved`
    trained_elsewhere: ClassVar[bool] = False  # so its rows may know more than a few labels do

    def solvable(self) -> Self:
        return self

    @abstractmethod
    def head_names(self) -> tuple[str, str]:
        """Of that layer's weight and bias."""

    def head(self) -> Head:
        return Head(*self.weights(*self.head_names()).values())

    def set_head(self, head: Head) -> None:
        whole = head.widened(self.head().weight.shape[1])
        self.assign(dict(zip(self.head_names(), whole, strict=True)))

    @abstractmethod
    def described(self, inputs: Any, boxes: Sequence[Floats]) -> Floats:
        """The class head's input for the boxes of every image."""

    def appearance(self, inputs: Any, boxes: Floats) -> Floats:
        return self.described(inputs, [boxes])

    def useful_features(self, across: float) -> int:
        """How many of those inputs tell of objects that are so many pixels across."""
        return self.head().weight.shape[1]

    @abstractmethod
    def correction_of(self, inputs: Any, old: Self, labels: Labels) -> Any:
        """The loss that is left for steps to learn once the class head is solved."""

    def with_finder(self) -> "WithFinder | None":
        """Itself, if where its added classes are can be solved too."""
        return None


class WithFinder(Solvable):
    """A detector in which a linear layer over each cell's features finds the added classes.

    It comes before the class that holds the weights, among a family's bases.
    """

    _FINDER = tuple(f"finder.{name}" for name in Finder._fields)

    def with_finder(self) -> Self:
        return self

    @abstractmethod
    def cells(self, inputs: Any) -> Located:
        """What the frozen layers make of one image, which is the finder's input."""

    def finder_rows(self) -> Finder:
        return Finder(*self.weights(*self._FINDER).values())

    def set_finder(self, rows: Finder) -> None:
        self.assign(dict(zip(self._FINDER, rows, strict=True)))

    @property
    def trained(self) -> int:
        """How many of its classes, the first ones, have no row in the finder."""
        return len(self.classes) - len(self.weights("finder.trust")["finder.trust"])

    def add_classes(self, names: Sequence[str]) -> None:
        super().add_classes(names)
        self.set_finder(self.finder_rows().grown(len(names)))

    def silence(self, output: int) -> None:
        super().silence(output)
        if output >= self.trained:
            self.set_finder(self.finder_rows().cleared(output - self.trained))

    def join(self, pupils: Sequence[Pupil[Self]]) -> None:
        trained, theirs = self.trained, [one.adapter.finder_rows() for one in pupils]
        rows = [[output - trained for output in one.outputs[trained:]] for one in pupils]
        self.set_finder(self.finder_rows().joined(theirs, rows))
        super().join(pupils)


def digest_of(weights: Mapping[str, Array]) -> bytes:
    """Their SHA-256."""
    digest = sha256()
    for tensor in weights.values():
        digest.update(to_numpy(tensor).tobytes())
    return digest.digest()


def output_names(count: int, given: Sequence[str] | None, own: Sequence[str] = ()) -> list[str]:
    """For `count` class outputs: the names given, or else the model's own, or else numbers."""
    if given is None:
        return list(own) if len(own) == count else [str(index) for index in range(count)]
    if isinstance(given, str) or len(given) != count:
        raise InputError(
            f"the model has {count} class outputs, but {len(given)} classes are named; give a "
            "name for each output, also for a detector's background"
        )
    return list(given)

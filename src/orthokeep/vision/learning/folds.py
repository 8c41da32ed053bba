"""A lesson's images in folds, so that each can be scored by a model that has not learned from it.

Neighbouring frames look alike, so a fold is a block of images in the order of their names.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from orthokeep.arrays import Floats
from orthokeep.io.spool import Spool
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.data.directories import in_natural_order
from orthokeep.vision.models.inference.detection import detect_in, detect_sample
from orthokeep.vision.models.protocols import Predictor

FOLDS = 3
LAST = FOLDS - 1

_LATER_BLOCK = 10  # images, of those that were not known at the start
_KEPT_BYTES = 50e6  # of features, in each fold
_KEPT_IMAGES = 50  # in each fold, where their features are not kept


class KeptImage(NamedTuple):
    """An image that is scored again."""

    sample: Sample  # with its pseudo-labels
    labelled: Sample  # without them
    before: Detections  # the old model's confident ones
    inputs: Callable[[], list[NDArray[Any]]] | None = None  # reads its 16-bit features

    def detected_by(self, adapter: Predictor) -> Detections:
        if self.inputs is None:
            return detect_sample(adapter, self.sample)
        return detect_in(adapter, adapter.inputs_from(self.inputs()), self.sample.size)


class Folds:
    def __init__(self, images: Sequence[Sample]) -> None:
        """Each class is dealt by itself, since a folder is often sorted by class."""
        objects = Counter(name for sample in images for name in sample.names)
        groups = defaultdict[str, set[Path]](set)
        for sample in images:
            groups[min(sample.names, key=lambda n: (objects[n], n), default="")].add(sample.image)
        self._folds = {
            image: FOLDS * place // len(own)
            for own in groups.values()
            for place, image in enumerate(in_natural_order(own))
        }
        self._later, self._room = 0, [_KEPT_BYTES] * FOLDS
        self._spool = Spool()
        self.kept: list[list[KeptImage]] = [[] for _ in range(FOLDS)]

    def of(self, sample: Sample) -> int:
        if sample.image not in self._folds:
            self._later += 1
            return self._later // _LATER_BLOCK % FOLDS
        return self._folds[sample.image]

    def one_after_another(self, images: Sequence[Sample]) -> list[Sample]:
        return sorted(images, key=lambda sample: self._folds.get(sample.image, 0))

    def with_the_last_fold_last(self, images: Sequence[Sample]) -> list[Sample]:
        return sorted(images, key=lambda sample: self._folds.get(sample.image) == LAST)

    def has_room(self, fold: int) -> bool:
        """It is limited, so that a long lesson takes no more space than a short one."""
        return self._room[fold] > 0

    def keep(self, fold: int, image: KeptImage, features: Sequence[NDArray[Any]] = ()) -> None:
        self.kept[fold].append(
            image._replace(inputs=self._spool.put(features) if features else None)
        )
        self._room[fold] -= sum(maps.nbytes for maps in features) or _KEPT_BYTES / _KEPT_IMAGES


class _Sums(Protocol):
    squares: Floats


Sums = TypeVar("Sums", bound=_Sums)


class SumsByFold(Generic[Sums]):
    """Their `squares` are large, so only the fold that was last asked for has them in RAM."""

    def __init__(self, empty: Callable[[], Sums]) -> None:
        self.all, self._present = [empty() for _ in range(FOLDS)], 0
        self._waiting: dict[int, Callable[[], list[Floats]]] = {}
        for fold in range(1, FOLDS):
            self._put_away(fold)

    def __getitem__(self, fold: int) -> Sums:
        if fold != self._present:
            self._put_away(self._present)
            (self.all[fold].squares,), self._present = self._waiting.pop(fold)(), fold
        return self.all[fold]

    def each(self, without: int | None = None) -> Iterator[Sums]:
        """Each is whole until the next is asked for."""
        return (self[fold] for fold in range(FOLDS) if fold != without)

    def _put_away(self, fold: int) -> None:
        self._waiting[fold] = Spool().put([self.all[fold].squares])
        self.all[fold].squares = np.empty(0)

"""What a lesson asks of its learner. There are two: `solved/` and `stepped/`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from orthokeep.core.memory.statistics import Statistics
from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.models.inference.views import Augmentation, View
from orthokeep.vision.models.protocols import Editable


class NewImage(NamedTuple):
    views: list[View]  # with its own labels; the first is the image as it is
    pseudo_labelled: Sample
    plain: Any | None  # the old model's features of the first view, if they are known
    fold: int
    before: Detections | None  # the old model's confident detections, if they are known
    false: Detections | None  # those of them that the labels rule out


class Learner(ABC):
    augmentation: Augmentation
    held_out_is_typical = True  # the models `without_each_fold` know at least half of the images

    @abstractmethod
    def see(self, image: NewImage) -> bool:
        """False if the loss is not finite."""

    @abstractmethod
    def result(self) -> Editable:
        """As it stands now. It may change with the next image."""

    @abstractmethod
    def without_each_fold(self) -> Mapping[int, Editable]:
        """For some folds, a model that has not learned from that one."""

    def statistics(self, *, last: bool = False) -> Statistics | None:
        """The `last` time, it frees what only further images would need."""
        return None

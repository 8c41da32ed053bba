"""What a model finds in one frame."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from orthokeep.errors import extra

if TYPE_CHECKING:
    import supervision as sv


@dataclass(frozen=True, eq=False)
class Found:
    """The objects in one frame, the surest first. A classifier gives one that fills the frame."""

    boxes: NDArray[np.float32]  # (n, 4): x0, y0, x1, y1 in the frame's pixels
    scores: NDArray[np.float32]
    names: list[str]
    class_ids: NDArray[np.int64]  # indices into the model's classes

    def __len__(self) -> int:
        return len(self.names)

    def to_supervision(self) -> "sv.Detections":
        """For supervision's trackers, zones and annotators."""
        with warnings.catch_warnings(), extra("pictures"):
            warnings.filterwarnings("ignore", "OpenCV")  # it works just as well without
            import supervision as sv

        names = np.array(self.names, dtype=str)
        return sv.Detections(
            self.boxes, confidence=self.scores, class_id=self.class_ids, data={"class_name": names}
        )

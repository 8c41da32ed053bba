"""A model that counts what passes a camera."""

from collections import Counter as Tally
from collections.abc import Sequence

import numpy as np

from orthokeep.errors import InputError
from orthokeep.vision.counting.belt import BeltCounter
from orthokeep.vision.counting.gate import GateCounter
from orthokeep.vision.counting.tracks import objects_in
from orthokeep.vision.data.boxes import Detections, areas, as_boxes, clipped
from orthokeep.vision.data.pictures import Picture
from orthokeep.vision.models.model import Model, Threshold


class Counter:
    """On a belt, or across a `line` of x0, y0, x1, y1 in pixels.

    Attributes:
        model: It may be replaced at any time.
        totals: By class.
    """

    def __init__(
        self, model: Model, line: Sequence[float] | None = None, threshold: Threshold = None
    ) -> None:
        if not model.adapter.traits.has_boxes:
            raise InputError("is a classifier, and counting needs a detector")
        model.thresholds(threshold)  # a wrong one should not wait for the first frame
        self.model, self.line, self._threshold, self.totals = model, line, threshold, Tally[str]()
        self.tracker: BeltCounter | GateCounter = (
            BeltCounter(self._detect)
            if line is None
            else GateCounter(self._detect, np.reshape(line, (2, 2)))
        )

    def see(self, time: float, picture: Picture) -> list[str]:
        """The classes of the objects that count now. Most frames are passed over."""
        self.totals.update(names := self.tracker.see(time, picture))
        return names

    def finish(self) -> list[str]:
        """The same, for the objects that are still in the frame at the end."""
        self.totals.update(names := self.tracker.finish())
        return names

    def tracks(self, time: float, picture: Picture) -> tuple[Detections, list[int]]:
        """Where the objects are, and their numbers."""
        classes = self.model.classes
        tracks = [(one, box) for one, box in self.tracker.tracks(time) if one.name in classes]
        boxes = clipped(as_boxes([box for _, box in tracks]) * (picture.size * 2), picture.size)
        ids = np.array([classes.index(one.name) for one, _ in tracks], np.int64)
        shown = areas(boxes) > 0
        numbers = [one.number for (one, _), own in zip(tracks, shown, strict=True) if own]
        return Detections(boxes, ids, np.ones(len(ids)), classes).at(shown), numbers

    def _detect(self, picture: Picture) -> Detections:
        threshold = self._threshold
        if isinstance(threshold, dict):  # A model that replaces the first may lack a class.
            threshold = {name: threshold[name] for name in threshold.keys() & self.model.classes}
        return objects_in(self.model(picture.rgb, threshold=threshold), picture.size)

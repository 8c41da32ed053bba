"""An operator who answers the page's questions from the true labels."""

import random
import time
from collections.abc import Sequence
from itertools import islice

from orthokeep.page.station import Station
from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import open_image
from orthokeep.vision.scoring import IOU
from orthokeep.vision.scoring import overlaps

CARDS = 8  # as on the page


class Operator:
    """It never moves a box. One that overlaps a true object by less than half is wrong."""

    def __init__(self, station: Station, stream: Sequence[Sample], name: str, seed: int) -> None:
        self.station, self.name, self.random = station, name, random.Random(seed)
        self.truth = {station.see(one.image.name, open_image(one.image)).id: one for one in stream}
        self.right = 0

    def draw_one_box(self) -> None:
        boxes = [(id, box) for id, one in self.truth.items() for box in one.only([self.name]).boxes]
        self.station.answer(*self.random.choice(boxes), self.name, True, None)

    def tick_lookalikes(self, ticks: int) -> None:
        """The cards in turn, each of which gives its place to the best in a frame not shown."""
        cards: dict[str, object] = {}
        for _ in range(ticks):
            for match in islice(self.station.lookalikes(self.name), 2 * CARDS):
                if len(cards) < CARDS:
                    cards.setdefault(match.frame, match.box)
            self._tick(frame := next(iter(cards)), cards.pop(frame))

    def tick_at_random(self, ticks: int) -> None:
        """Among the proposals that have a chance of about 2% or more to be an object."""
        looks = self.station.index.looks
        boxes = [(id, box) for id, one in looks.items() for box in one.boxes[one.odds > -4]]
        answered = [*self.station.store.answers().values()]
        boxes = [
            (id, box)
            for id, box in boxes
            if not any(id == one.frame and overlaps(box, one.box) > IOU for one in answered)
        ]
        for frame, box in self.random.sample(boxes, ticks):
            self._tick(frame, box)

    def learn_and_accept(self) -> None:
        id = self.station.learn()
        while (lesson := self.station.lessons.current).status == "learning":
            time.sleep(0.2)
        assert lesson.result, lesson.error
        self.station.accept(id)

    def _tick(self, frame: str, box) -> None:
        right = bool((overlaps(box, self.truth[frame].only([self.name]).boxes) >= IOU).any())
        self.station.answer(frame, tuple(box.tolist()), self.name, right, None)
        self.right += right

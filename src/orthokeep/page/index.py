"""What one model makes of the kept frames. A model that replaces it gets a new index."""

from collections.abc import Callable, Collection, Iterable
from threading import Lock

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.core.memory.statistics import Head
from orthokeep.page.frames import KeptFrame
from orthokeep.vision.discovery.answers import Answer
from orthokeep.vision.discovery.groups import Discovery, discovery_in
from orthokeep.vision.discovery.looks import Look, features_in, look_at
from orthokeep.vision.discovery.search import Metric
from orthokeep.vision.models.model import Model


class Index:
    """Its dicts are replaced and never changed, so any thread may read them."""

    def __init__(self, model: Model, frame_of: Callable[[str], KeptFrame]) -> None:
        self.model, self._frame_of = model, frame_of
        self.looks: dict[str, Look] = {}
        self.discovery: Discovery[str] | None = None
        self.grouped: Collection[str] = ()  # the frames of that discovery
        self._features: dict[Answer, Floats] = {}
        self._metric: tuple[Metric, set[str]] | None = None  # and the frames of its time
        self._running, self._fitting = Lock(), Lock()

    def look(self, frame: str | KeptFrame) -> Look:
        id = frame if isinstance(frame, str) else frame.id
        if look := self.looks.get(id):
            return look
        image = (self._frame_of(frame) if isinstance(frame, str) else frame).image()
        with self._running:
            look = self.looks.get(id) or look_at(self.model.adapter, image)
            self.looks = self.looks | {id: look}
        return look

    def keep_only(self, frames: Collection[str]) -> None:
        with self._running:
            self.looks = {id: look for id, look in self.looks.items() if id in frames}
            self._features = {a: one for a, one in self._features.items() if a.frame in frames}

    def regroup(self, frames: Iterable[str]) -> None:
        known = self.looks
        looks = {id: known[id] for id in frames if id in known}
        self.discovery, self.grouped = discovery_in(looks, self.model.statistics), set(looks)

    def likeness(self, answers: Iterable[Answer], name: str) -> Head | None:
        """What scores look-alikes for this name, once an answer gives an example."""
        answers = [*answers]
        right = [self._features_of(one) for one in answers if one.name == name and one.right]
        wrong = [self._features_of(one) for one in answers if one.denies(name)]
        return self.metric().likeness(right, wrong) if right else None

    def metric(self) -> Metric:
        """It is fitted again once half of the frames are new to it."""
        with self._fitting:
            looks = self.looks
            if not self._metric or 2 * len(looks.keys() - self._metric[1]) > len(looks):
                self._metric = Metric.of([*looks.values()]), set(looks)
            return self._metric[0]

    def _features_of(self, answer: Answer) -> Floats:
        if (features := self._features.get(answer)) is None:
            features = self.look(answer.frame).features_of(answer.box)
            with self._running:
                if features is None:
                    image = self._frame_of(answer.frame).image()
                    features = features_in(self.model.adapter, image, answer.box)
                self._features = self._features | {answer: np.array(features)}
        return features

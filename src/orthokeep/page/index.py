"""What one model makes of the kept frames. A model that replaces it gets a new index."""

import uuid
from collections.abc import Callable, Collection, Iterable
from threading import Lock

import numpy as np

from orthokeep.arrays import Floats
from orthokeep.core.memory.statistics import Head
from orthokeep.page.frames import KeptFrame
from orthokeep.vision.discovery.answers import Answer
from orthokeep.vision.discovery.groups import Discovery, discovery_in
from orthokeep.vision.discovery.proposals import FrameProposals, features_in, proposals_in
from orthokeep.vision.discovery.search import Metric
from orthokeep.vision.models.model import Model


class Index:
    """Its dicts are replaced and never changed, so any thread may read them."""

    def __init__(self, model: Model, frame_of: Callable[[str], KeptFrame]) -> None:
        self.model, self._frame_of, self.id = model, frame_of, uuid.uuid4().hex
        self.proposals: dict[str, FrameProposals] = {}
        self.discovery: Discovery[str] | None = None
        self.grouped: Collection[str] = ()  # the frames of that discovery
        self._features: dict[Answer, Floats] = {}
        self._metric: tuple[Metric, set[str]] | None = None  # and the frames of its time
        self.running, self._fitting = Lock(), Lock()  # The first is for running the model.

    def in_frame(self, frame: str | KeptFrame) -> FrameProposals:
        id = frame if isinstance(frame, str) else frame.id
        if in_frame := self.proposals.get(id):
            return in_frame
        image = (self._frame_of(frame) if isinstance(frame, str) else frame).image()
        with self.running:
            in_frame = self.proposals.get(id) or proposals_in(self.model.adapter, image)
            self.proposals = self.proposals | {id: in_frame}
        return in_frame

    def keep_only(self, frames: Collection[str]) -> None:
        with self.running:
            self.proposals = {
                id: in_frame for id, in_frame in self.proposals.items() if id in frames
            }
            self._features = {a: one for a, one in self._features.items() if a.frame in frames}

    def regroup(self, frames: Iterable[str]) -> None:
        known = self.proposals
        proposals = {id: known[id] for id in frames if id in known}
        self.discovery, self.grouped = (
            discovery_in(proposals, self.model.statistics_of_every_class),
            set(proposals),
        )

    def likeness(self, answers: Iterable[Answer], name: str) -> Head | None:
        """What scores look-alikes for this name, once an answer gives an example."""
        answers = [*answers]
        right = [self._features_of(one) for one in answers if one.name == name and one.right]
        wrong = [self._features_of(one) for one in answers if one.denies(name)]
        return self.metric().likeness(right, wrong) if right else None

    def metric(self) -> Metric:
        """It is fitted again once half of the frames are new to it."""
        with self._fitting:
            proposals = self.proposals
            if not self._metric or 2 * len(proposals.keys() - self._metric[1]) > len(proposals):
                self._metric = Metric.of([*proposals.values()]), set(proposals)
            return self._metric[0]

    def _features_of(self, answer: Answer) -> Floats:
        if (features := self._features.get(answer)) is None:
            features = self.in_frame(answer.frame).features_of(answer.box)
            with self.running:
                if features is None:
                    image = self._frame_of(answer.frame).image()
                    features = features_in(self.model.adapter, image, answer.box)
                self._features = self._features | {answer: np.array(features)}
        return features

"""Searching all proposals for what looks like a few examples."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np
from typing_extensions import NamedTuple

from orthokeep.arrays import Floats
from orthokeep.core.memory.statistics import Head
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.discovery.proposals import FrameProposals

Key = TypeVar("Key", bound=Hashable)  # of a frame

_FITTED_ON = 150  # frames, at most
_DAMPING = 2.0  # of the covariance, as a multiple of its mean eigenvalue
_RIDGE = 1.0  # beside a typical proposal's squared length, which is 1
_ODDS_WEIGHT, _LEAST_ODDS = 0.15, -8.0
_TOO_ALIKE, _SEEN = 1.15, 1.0
_LEAST_LEVEL = 0.55  # as a score, for a class that few of the proposals show


class Match(NamedTuple, Generic[Key]):
    frame: Key
    size: Size
    box: Floats
    score: float


class Metric(NamedTuple):
    """Whitens features, so that what most proposals vary in anyway counts for little."""

    centre: Floats
    precision: Floats

    @classmethod
    def of(cls, proposals: Sequence[FrameProposals]) -> "Metric":
        some = proposals[:: len(proposals) // _FITTED_ON + 1]
        features = np.concatenate([one.features for one in some], dtype=np.float32)
        centre, count = features.sum(0) / max(len(features), 1), max(len(features), 1)
        features -= centre
        covariance = features.T @ features / count
        damping = np.float32(_DAMPING * covariance.diagonal().mean() + 1e-6)
        precision = np.linalg.inv(covariance + damping * np.eye(len(centre), dtype=np.float32))
        return cls(centre, precision / max(np.vdot(precision, covariance), 1e-6))

    def likeness(self, right: Sequence[Floats], wrong: Sequence[Floats]) -> Head:
        """Ridge regression, scaled so that the right examples score 1 and the centre 0."""
        examples = np.array([*right, *wrong], np.float32) - self.centre
        directions, targets = examples @ self.precision, np.arange(len(examples)) < len(right)
        gram = directions @ examples.T + _RIDGE * np.eye(len(examples))
        weight = np.linalg.solve(gram, targets) @ directions
        weight = (weight / max(examples[targets].mean(0) @ weight, 1e-9)).astype(np.float32)
        return Head(weight[None], -(weight @ self.centre)[None])


def scores_of(in_frame: FrameProposals, likeness: Head) -> Floats:
    return likeness(in_frame.features.astype(np.float32))[:, 0]


def matches(
    proposals: Mapping[Key, FrameProposals],
    likeness: Head,
    level: float = np.inf,
    seen: Collection[Key] = (),
) -> Iterator[Match[Key]]:
    """All proposals, the best first. One that is unlikely to be an object at all ranks lower.

    Args:
        level: The score that ranks best, in standard deviations. Higher ones rank a little lower.
        seen: Frames whose proposals rank lower.
    """
    frames = [key for key, in_frame in proposals.items() for _ in in_frame.boxes]
    if not frames:
        return
    scores = np.concatenate([scores_of(in_frame, likeness) for in_frame in proposals.values()])
    boxes = np.concatenate([in_frame.boxes for in_frame in proposals.values()])
    odds = np.concatenate([in_frame.odds for in_frame in proposals.values()]).clip(_LEAST_ODDS, 0)
    merit = scores / (scores.std() + 1e-9)
    merit -= _TOO_ALIKE * (merit - max(level, _LEAST_LEVEL / (scores.std() + 1e-9))).clip(min=0)
    merit += _ODDS_WEIGHT * odds - _SEEN * np.array([key in seen for key in frames])
    for row in np.argsort(-merit):
        yield Match(frames[row], proposals[frames[row]].size, boxes[row], float(scores[row]))

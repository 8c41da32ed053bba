"""Groups of similar objects that neither the known classes nor the background explain.

A single object that is far from every class is usually a poor box, so only groups count.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Generic

import numpy as np
from numpy.typing import NDArray
from typing_extensions import NamedTuple

from orthokeep.arrays import Floats
from orthokeep.core.memory.statistics import RunningStatistics, Statistics
from orthokeep.vision.data.boxes import areas, nms, overlaps
from orthokeep.vision.discovery.mixture import components
from orthokeep.vision.discovery.proposals import FrameProposals
from orthokeep.vision.discovery.search import Key, Match

LEAST_FRAMES = 30  # for a verdict that something is new
MOST_GROUPS = 5

_NOTABLE, _FOR_FRAMES = 0.056, 150  # the least notability, and the most frames that count in it
_LEAST_MEMBERS = 8
_MOST_POINTS = 2500
_DAMPING = 1.0
_BACKGROUND, _FAINT, _EVEN, _SURE = -5.0, -4.5, -2.5, 1.0  # a proposal's odds
_ODDS_SCALE = 1.5
_ENOUGH = 20  # proposals, for a mean
_INSIDE = 0.5  # of a box, from which it shows the same object as another
_SIZE_WEIGHT = 2.0  # odds for each e-fold of area, so that a whole goes before its parts
_EDGE, _LARGE = 0.01, 0.15  # of the frame's width, and of its area


class Group(NamedTuple, Generic[Key]):
    objects: list[Match[Key]]  # the most typical first
    taken_for: str | None  # by the model, most often
    notability: float
    notable: bool


class Discovery(NamedTuple, Generic[Key]):
    new: bool
    groups: list[Group[Key]]  # the most notable first


def discovery_in(
    proposals: Mapping[Key, FrameProposals], statistics: Statistics | None
) -> Discovery[Key]:
    """A model with no class statistics is judged by its own detections in these frames."""
    keys, each = [*proposals], [*proposals.values()]
    places = [
        (n, row) for n, in_frame in enumerate(each) for row in np.flatnonzero(_whole(in_frame))
    ]
    odds = np.array([each[n].odds[row] for n, row in places], np.float32)
    background = _spread(np.flatnonzero(odds < _BACKGROUND))
    if len(likely := _spread(np.flatnonzero(odds > _FAINT))) < 2 * _LEAST_MEMBERS:
        return Discovery(False, [])

    def features(rows: NDArray[np.int64]) -> Floats:
        return np.array([each[places[n][0]].features[places[n][1]] for n in rows], np.float32)

    objects = [
        Match(keys[n], each[n].size, each[n].boxes[row], float(each[n].odds[row]))
        for n, row in (places[one] for one in likely)
    ]
    names, own = [proposals[one.frame].taken_for(one.box) for one in objects], features(likely)
    known = statistics or _statistics_of(own, names)

    def whitened(rows: Floats) -> Floats:
        return known.whitened(rows[:, : known.size].astype(np.float32), _DAMPING)

    points, sure = whitened(own), np.array([*map(bool, names)]) & (odds[likely] > _SURE)
    means = _shifted(whitened(known.means[known.counts > 0]), points[sure])
    counts = known.counts[known.counts > 0]
    if len(background) >= _ENOUGH:
        means = np.concatenate([means, whitened(features(background).mean(0, keepdims=True))])
        counts = np.append(counts, np.inf)
    weights = 1 / (1 + np.exp((_EVEN - odds[likely]) / _ODDS_SCALE))
    frames = np.array([places[one][0] for one in likely])
    # A group must explain much, and have many members. More frames alone must not make it notable.
    share = min(_FOR_FRAMES / len(proposals), 1) * (odds > _FAINT).sum() / len(likely)
    found, groups = components(points, means, counts, weights, frames, _LEAST_MEMBERS), []
    for members, gain, weight in islice(found, MOST_GROUPS):
        notability = float(gain * (share * weight) ** 0.5)
        notable = notability >= _NOTABLE and len(proposals) >= LEAST_FRAMES
        shown = members[_one_box_each([objects[n] for n in members], frames[members])]
        alike, name = [objects[n] for n in shown], commonest(names[n] for n in shown)
        groups.append(Group(alike, name, notability, notable))
    groups.sort(key=lambda group: -group.notability)
    return Discovery(any(group.notable for group in groups), groups)


def commonest(names: Iterable[str | None]) -> str | None:
    return next((name for name, _ in Counter(names).most_common(1)), None)


def _one_box_each(objects: Sequence[Match[Key]], frames: NDArray[np.int64]) -> NDArray[np.int64]:
    """A large object that the box head does not know also gets boxes on its parts."""
    boxes = np.array([one.box for one in objects])
    inside = overlaps(boxes, boxes, of_first=True) > _INSIDE
    odds = np.array([one.score for one in objects]) + _SIZE_WEIGHT * np.log(areas(boxes))
    return np.sort(nms((inside | inside.T) & (frames[:, None] == frames), odds))


def _whole(in_frame: FrameProposals) -> NDArray[np.bool_]:
    """Objects that the frame's edge cuts look strange, and alike. Large ones are cut anyway."""
    (width, height), margin = in_frame.size, _EDGE * in_frame.size[0]
    inside = (in_frame.boxes[:, :2] > margin) & (
        in_frame.boxes[:, 2:] < np.array(in_frame.size) - margin
    )
    return np.logical_or(inside.all(1), areas(in_frame.boxes) > _LARGE * width * height)


def _spread(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_POINTS)).astype(int)]


def _shifted(means: Floats, sure: Floats) -> Floats:
    """By what other light, or another camera, does to all the objects that the model is sure of."""
    nearest = (np.square(means).sum(1) - 2 * sure @ means.T).argmin(1)
    return means + (sure - means[nearest]).sum(0) / (len(sure) + _ENOUGH)


def _statistics_of(features: Floats, names: Sequence[str | None]) -> Statistics:
    """If it detects next to nothing, all proposals are taken as one class."""
    detected = np.array([*map(bool, names)])
    enough = detected.sum() >= _ENOUGH
    kinds, classes = np.unique([str(name) * int(enough) for name in names], return_inverse=True)
    running, rows = RunningStatistics(len(kinds), features.shape[1]), detected | ~enough
    running.add(features[rows], classes[rows])
    return running.statistics()

"""An operator's answers about single objects, and the labels that a lesson gets from them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orthokeep.core.memory.statistics import Head
from orthokeep.vision.data.boxes import overlaps
from orthokeep.vision.data.sample import Box, Sample
from orthokeep.vision.discovery.groups import Group
from orthokeep.vision.discovery.proposals import FrameProposals
from orthokeep.vision.discovery.search import Match, matches, scores_of

NOTHING = ""  # as a name: no class should be detected here

_FIRST = 5  # right answers
_LEVEL, _RISE = 2.2, 0.15  # standard deviations of the likeness
_SAME_IOU = 0.7
_NEAR_IOU, _INSIDE = 0.4, 0.7
_POSSIBLE = 0.35  # of the likeness, from which an unconfirmed proposal may be of the class
_ALIKE = 0.1  # the same, for the median of a group
_REACHING = 0.1  # of a confirmed object


class Answer(NamedTuple):
    """That a box is, or is not, of a class."""

    frame: str
    box: Box
    name: str
    right: bool

    def in_words(self) -> str:
        return f"{'' if self.right else 'not '}{self.name or 'nothing to detect'}"

    def is_on(self, other: "Answer") -> bool:
        return self.frame == other.frame and overlaps(self.box, other.box).item() > _SAME_IOU

    def denies(self, name: str) -> bool:
        return self.right != (self.name == name)

    def contradicts(self, other: "Answer") -> bool:
        """If it is on the same object."""
        return (self.right and other.denies(self.name)) or (other.right and self.denies(other.name))


def to_ask(
    proposals: Mapping[str, FrameProposals], likeness: Head, answers: Collection[Answer], name: str
) -> Iterator[Match[str]]:
    """The matches that no answer has settled, with those first that would teach the most.

    The very best are near copies of the examples, from which a lesson would learn one variety of
    the class. So after the first few, fairly good ones are asked, unless those are mostly wrong.
    A frame that has no example yet is favoured, since a lesson gains most from more scenes.
    """
    by_frame = defaultdict[str, list[Answer]](list)
    for answer in answers:
        by_frame[answer.frame].append(answer)
    right = [one.frame for one in answers if one.name == name and one.right]
    wrong = sum(one.name == name for one in answers) - len(right)
    level = _LEVEL + _RISE * max(wrong - 2 * len(right), 0)
    exploring = (level, set(right)) if len(right) >= _FIRST else ()
    for match in matches(proposals, likeness, *exploring):
        if not _settled(match.box, by_frame.get(match.frame, ()), name).item():
            yield match


def settles(answers: Collection[Answer], frame: str, box: ArrayLike, name: str) -> bool:
    return bool(_settled(box, [one for one in answers if one.frame == frame], name).item())


def _settled(boxes: ArrayLike, answers: Sequence[Answer], name: str) -> NDArray[np.bool_]:
    """Whether each is a confirmed object of this name, a part of one, or known to be none."""
    own = [one.box for one in answers if one.name == name and one.right]
    others = [one.box for one in answers if one.denies(name)]
    same = (overlaps(boxes, own) > _NEAR_IOU) | (overlaps(boxes, own, of_first=True) > _INSIDE)
    return np.logical_or(same.any(1), (overlaps(boxes, others) > _SAME_IOU).any(1))


def sample_of(
    image: Path, in_frame: FrameProposals, answers: Sequence[Answer], likenesses: Mapping[str, Head]
) -> Sample:
    """The frame of these answers. What may be of a class, but is unconfirmed, becomes a crowd.

    A crowd is painted over. So it must not reach into a confirmed object, whose features would
    then be unlike those in any real frame.
    """
    labels = [one for one in answers if one.right and one.name != NOTHING]
    crowds = []
    for name, likeness in likenesses.items():
        possible = in_frame.boxes[scores_of(in_frame, likeness) > _POSSIBLE]
        boxes = np.concatenate(
            [possible, in_frame.found.boxes[np.array(in_frame.found.names) == name]]
        )
        apart = (overlaps([one.box for one in labels], boxes, of_first=True) <= _REACHING).all(0)
        boxes = boxes[apart & ~_settled(boxes, answers, name)]
        crowds += [(name, tuple(box)) for box in boxes.tolist()]
    refuted = [
        one.box
        for one in answers
        if (taken := in_frame.taken_for(one.box)) and one.denies(taken) and one not in labels
    ]
    names, own = tuple(one.name for one in labels), tuple(one.box for one in labels)
    return Sample(image, in_frame.size, names, own, crowds=tuple(crowds), refuted=tuple(refuted))


def taught_classes(
    answers: Collection[Answer], in_frame: Callable[[str], FrameProposals]
) -> set[str]:
    """Those that the answers name, and those whose false detections they point out."""
    names = {one.name for one in answers if one.right}
    names |= {
        in_frame(one.frame).taken_for(one.box) or NOTHING for one in answers if one.name == NOTHING
    }
    return names - {NOTHING}


def is_like(group: Group[str], proposals: Mapping[str, FrameProposals], likeness: Head) -> bool:
    """Whether its objects are mostly look-alikes."""
    kept = (
        proposals[one.frame].features_of(one.box) for one in group.objects if one.frame in proposals
    )
    scores = [likeness(one[None].astype(np.float32)).item() for one in kept if one is not None]
    return bool(scores and np.median(scores) > _ALIKE)

"""From many boxes of one object to its detections, in matrix form so that it exports as it is."""

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.vision.families.detector.common import FAINTEST, Proposals
from orthokeep.vision.families.detector.geometry import overlap

_SAME_BOX_IOU = 0.75  # whatever the classes, so that a vest survives on a person
_SAME_CLASS_IOU = 0.5
_VOTING_IOU = 0.6
_MOST_GUESSES = 300  # in one image


def distinct(
    boxes: Tensor, scores: Tensor, considered: int, most: int, *, fixed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The surest cells that no surer one nearly repeats, each with the mean of the boxes near it.

    Returns those boxes, their cells' indices, and whether each is real. If their number is `fixed`,
    it is made up to `most` with some that are not, and otherwise to one, since runtimes differ on
    empty arrays.
    """
    scores, cells = _surest(scores * (scores > FAINTEST), considered, fixed=fixed)
    boxes = boxes[cells]
    overlaps = overlap(boxes[:, None], boxes)
    scores_left = scores * _unbeaten(overlaps > _SAME_BOX_IOU, scores)
    scores_left, kept = _surest(scores_left, most, fixed=fixed)
    votes = (overlaps[kept] > _VOTING_IOU) * scores.square()
    return votes @ boxes / (votes.sum(1, keepdim=True) + 1e-12), cells[kept], scores_left > 0


def best_of_their_class(boxes: Tensor, classes: Tensor, scores: Tensor) -> Tensor:
    limits = torch.where(classes[:, None] == classes, _SAME_CLASS_IOU, _SAME_BOX_IOU)
    return _unbeaten(overlap(boxes[:, None], boxes) > limits, scores)


def with_second_guesses(proposals: Proposals) -> tuple[Tensor, Tensor, Tensor]:
    """Boxes, classes and scores, the surest first. A box comes again for each of its other classes.

    Those guesses score under `FAINTEST`, so that only average precision counts them. The fourth
    root was chosen on validation data: the class head is too sure of its first choice.
    """
    boxes, objectness, probabilities = proposals
    probability, classes = probabilities.max(1)
    others = probabilities.scatter(1, classes[:, None], 0.0)
    guesses = FAINTEST * objectness[:, None] * others.sqrt().sqrt()
    guesses, places = _surest(guesses.flatten(), _MOST_GUESSES, fixed=True)
    scores, order = torch.cat([objectness * probability.sqrt(), guesses]).sort(descending=True)
    kept, count = order[scores > 0], probabilities.shape[1]
    boxes, classes = (
        torch.cat([boxes, boxes[places // count]]),
        torch.cat([classes, places % count]),
    )
    return boxes[kept], classes[kept], scores[scores > 0]


def _unbeaten(rivals: Tensor, scores: Tensor) -> Tensor:
    """Of two equal scores, the earlier wins."""
    index = torch.arange(scores.shape[0], device=scores.device)
    ahead = (scores > scores[:, None]) | ((scores == scores[:, None]) & (index < index[:, None]))
    return (rivals & ahead).float().sum(1) == 0


def _surest(scores: Tensor, most: int, *, fixed: bool) -> tuple[Tensor, Tensor]:
    best, indices = F.pad(scores, (0, most)).topk(most)
    if not fixed:
        shown = (best > 0) | (torch.arange(most, device=best.device) == 0)
        best, indices = best[shown], indices[shown]
    return best, indices * (best > 0)

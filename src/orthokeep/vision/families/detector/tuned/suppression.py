"""From many boxes of one object to one, in matrix form so that it exports as it is."""

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.vision.families.detector.common import FAINTEST
from orthokeep.vision.families.detector.geometry import overlap

_SAME_BOX_IOU = 0.75  # whatever the classes, so that a vest survives on a person
_SAME_CLASS_IOU = 0.5
_VOTING_IOU = 0.6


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

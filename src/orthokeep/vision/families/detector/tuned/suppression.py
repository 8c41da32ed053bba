"""From many boxes of one object to one, in matrix form so that it exports as it is."""

import torch
from torch import Tensor

from orthokeep.vision.families.cells import overlap

_SAME_BOX_IOU = 0.75  # whatever the classes, so that a vest survives on a person
_SAME_CLASS_IOU = 0.5
_VOTING_IOU = 0.6


def merged(boxes: Tensor, confidence: Tensor) -> tuple[Tensor, Tensor]:
    """Each box as the mean of those near it, and whether none that is surer nearly equals it."""
    overlaps = overlap(boxes[:, None], boxes)
    votes = (overlaps > _VOTING_IOU) * confidence.square()
    voted = votes @ boxes / (votes.sum(1, keepdim=True) + 1e-12)
    return voted, _unbeaten(overlaps > _SAME_BOX_IOU, confidence)


def best_of_their_class(boxes: Tensor, classes: Tensor, scores: Tensor) -> Tensor:
    limits = torch.where(classes[:, None] == classes, _SAME_CLASS_IOU, _SAME_BOX_IOU)
    return _unbeaten(overlap(boxes[:, None], boxes) > limits, scores)


def _unbeaten(rivals: Tensor, scores: Tensor) -> Tensor:
    """Of two equal scores, the earlier wins."""
    index = torch.arange(scores.shape[0], device=scores.device)
    ahead = (scores > scores[:, None]) | ((scores == scores[:, None]) & (index < index[:, None]))
    return (rivals & ahead).float().sum(1) == 0

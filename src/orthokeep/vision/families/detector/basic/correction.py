"""A loss for the locator that changes only what the old locator gets wrong.

Steps toward the labels of objects that it already finds add noise and little else. So wherever the
old locator is right, or the labels are silent, its own outputs are the target.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from orthokeep.vision.families.detector.basic.locator import Cells
from orthokeep.vision.families.detector.basic.losses import locating_term, owners_of
from orthokeep.vision.families.types import Term

_FOUND_IOU = 0.6
_ABOUT_IOU = 0.4  # with an object, for a cell's box to be a claim about that object


def correcting_term(cells: Cells, before: Cells, threshold: float, boxes: Tensor) -> Term:
    """For one image."""
    with torch.no_grad():
        objectness, overlap = before.objectness[0].sigmoid(), box_iou(before.boxes()[0], boxes)
        found = ((overlap >= _FOUND_IOU) & (objectness[:, None] >= threshold)).any(0)
        owners = owners_of(before, boxes)
        settled = F.pad(found, (0, 1))[owners]  # the cells of the objects that it finds
        about = overlap > _ABOUT_IOU
        trusted = settled | ~about[:, ~found].any(1)
    positive = (owners >= 0) & ~settled
    term = locating_term(cells, positive[None], boxes[owners[positive]], objectness * trusted)
    held = settled | (trusted & ~positive & (objectness >= threshold))
    moved = (cells.outputs - before.outputs)[0, held, 1:].square().sum()
    return Term(term.total + moved, term.targets, term.outputs)

"""Everything in a frame that may be an object, whether or not the model detects it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from orthokeep.arrays import Floats
from orthokeep.vision.data.boxes import Detections, areas, as_boxes, clipped, nms, overlaps
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.models.cells import CellOutputs
from orthokeep.vision.models.inference.detection import detect_in
from orthokeep.vision.models.inference.views import box_scale, plain_picture
from orthokeep.vision.models.outputs import named
from orthokeep.vision.models.protocols import (
    Dense,
    DenseSolvable,
    Embedder,
    Predictor,
    names_every_object,
)
from orthokeep.vision.runtime import inference

_MOST = 24  # proposals in a frame
_MOST_PARTS, _MOST_OWN_PARTS = 48, 20  # further ones: of a YOLO, and of our detector's worse boxes
_PART = -4.75  # as the odds of those, which count neither as objects nor as the background
_CELLS, _CONSIDERED = 600, 60  # the likeliest, before and after suppression
_SAME_IOU, _VOTING_IOU = 0.5, 0.6
_MIDDLE = 0.7  # of a box's sides
_USUAL_AGREEMENT, _AGREEMENT_WEIGHT = 0.7, 12.0
_SMALLEST = 4  # pixels
_SAME_BOX = 0.2  # pixels, to which the page rounds


class FrameProposals(NamedTuple):
    """One frame's proposals, the likeliest first, and the model's own detections."""

    size: Size
    boxes: Floats
    odds: Floats  # roughly the log-odds that a box is an object
    features: Floats  # in 16 bits
    found: Detections

    def features_of(self, box: Sequence[float] | Floats) -> Floats | None:
        """If it is one of the proposals."""
        return next(iter(self.features[(abs(self.boxes - box) <= _SAME_BOX).all(1)]), None)

    def taken_for(self, box: ArrayLike) -> str | None:
        """The class as which the model detects it."""
        overlap = overlaps(self.found.boxes, box)[:, 0]
        return self.found.names[overlap.argmax()] if (overlap > _SAME_IOU).any() else None


def proposals_in(adapter: Predictor, image: Image.Image) -> FrameProposals:
    with inference():
        inputs, scale = _prepared(adapter, image)
        found = detect_in(adapter, inputs, image.size)
        cells = adapter.cells(inputs) if isinstance(adapter, Dense) else None
        if cells and isinstance(adapter, DenseSolvable) and adapter.names_every_object:
            boxes, odds = _of_cells(cells)
            # The dense head's faint scores are noise, and no sign of an object.
            added = adapter.confident(found.at(found.classes >= adapter.trained))
            boxes, odds = _with_added(boxes / scale, odds, added)
        else:
            boxes, odds = _with_added(as_boxes([]), np.zeros(0, np.float32), found)
        boxes = clipped(boxes, image.size)
        kept = np.flatnonzero(_is_visible(boxes))[:_MOST]
        boxes, odds = boxes[kept], odds[kept]
        if cells:
            parts = clipped(_parts(cells) / scale, image.size)
            parts = parts[_is_visible(parts) & (overlaps(parts, boxes) <= _VOTING_IOU).all(1)]
            most = _MOST_OWN_PARTS if names_every_object(adapter) else _MOST_PARTS
            boxes = np.concatenate([boxes, parts[:most]], dtype=np.float32)
            odds = np.append(odds, np.full(len(boxes) - len(odds), _PART, np.float32))
        some = boxes if len(boxes) else as_boxes([0, 0, *image.size])  # never none
        features = Embedder.of(adapter).embeddings(inputs, [some * scale])[: len(boxes)]
    features = np.nan_to_num(features.astype(np.float16))
    found = named(adapter.confident(found), adapter.classes)
    return FrameProposals(image.size, boxes, odds, features, found)


def features_in(adapter: Predictor, image: Image.Image, box: Sequence[float]) -> Floats:
    with inference():
        inputs, scale = _prepared(adapter, image)
        return Embedder.of(adapter).embeddings(inputs, [as_boxes(box) * scale])[0]


def _prepared(adapter: Predictor, image: Image.Image) -> tuple[Any, Floats]:
    inputs = adapter.prepare_images([plain_picture(image, adapter)])
    return inputs, box_scale(image.size, adapter.input_side(image.size))


def _of_cells(cells: CellOutputs) -> tuple[Floats, Floats]:
    """A box head gives almost no objectness to what had no label in its training. But the cells on
    such an object still agree on its box, as those on the background do not.
    """
    likeliest = np.argsort(-cells.logits)[:_CELLS]
    rivals = overlaps(cells.boxes[likeliest], cells.boxes[likeliest]) > _SAME_IOU
    own = likeliest[nms(rivals, cells.logits[likeliest])[:_CONSIDERED]]
    boxes, logits, (centres, strides) = cells.boxes[own], cells.logits[own], cells.grid
    overlap = overlaps(boxes, cells.boxes)

    reach = np.maximum(_MIDDLE * (boxes[:, 2:] - boxes[:, :2]) / 2, 0.75 * strides[own, None])
    offsets = abs(centres - (boxes[:, None, :2] + boxes[:, None, 2:]) / 2)
    inside = (offsets <= reach[:, None]).all(2) & (strides == strides[own, None])
    agreement = (overlap * inside).sum(1) / inside.sum(1).clip(min=1)

    votes = (overlap > _VOTING_IOU) * np.exp(2 * (cells.logits - logits[:, None]).clip(max=0))
    voted = votes @ cells.boxes / votes.sum(1, keepdims=True).clip(min=1e-9)
    odds = logits + _AGREEMENT_WEIGHT * (agreement - _USUAL_AGREEMENT)
    return voted.astype(np.float32), odds.astype(np.float32)


def _parts(cells: CellOutputs) -> Floats:
    """A helmet gets no score. But neighbouring cells on it agree on its box, whereas on
    the background each box moves along with its cell.
    """
    boxes, (centres, strides) = cells.boxes, cells.grid
    drift = np.zeros(len(boxes), np.float32)
    for stride in np.unique(strides):
        level = np.flatnonzero(strides == stride)
        width = int((centres[level, 1] == centres[level[0], 1]).sum())
        around, own = np.pad(level.reshape(-1, width), 1, "reflect"), boxes[level]
        sideways = (around[1:-1, :-2], around[1:-1, 2:]), (around[:-2, 1:-1], around[2:, 1:-1])
        for side, neighbours in zip((own[:, 2:] - own[:, :2]).T, sideways, strict=True):
            best = np.maximum(*(_paired_overlaps(own, boxes[one.ravel()]) for one in neighbours))
            drift[level] += (1 - best) / np.minimum(2 * stride / (side.clip(min=0) + stride), 1)
    visible = np.flatnonzero(_is_visible(boxes))
    steadiest = visible[np.argsort(drift[visible])[:_CELLS]]
    overlap = overlaps(boxes[steadiest], boxes[steadiest])
    votes = overlap[nms(overlap > _SAME_IOU, -drift[steadiest])] > _VOTING_IOU
    return (votes @ boxes[steadiest] / votes.sum(1, keepdims=True)).astype(np.float32)


def _paired_overlaps(first: Floats, second: Floats) -> Floats:
    sides = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    shared = sides.clip(min=0).prod(1)
    return shared / (areas(first) + areas(second) - shared).clip(min=1e-9)


def _is_visible(boxes: Floats) -> Any:
    return (boxes[:, 2:] - boxes[:, :2]).min(1) >= _SMALLEST


def _with_added(boxes: Floats, odds: Floats, found: Detections) -> tuple[Floats, Floats]:
    """With these detections too, and one box for each object, the likeliest first."""
    scores = found.scores[:_CELLS].clip(1e-6, 1 - 1e-4)
    boxes = np.concatenate([boxes, found.boxes[:_CELLS]])
    odds = np.concatenate([odds, np.log(scores / (1 - scores))])
    kept = nms(overlaps(boxes, boxes) > _VOTING_IOU, odds)
    return boxes[kept], odds[kept]

"""Solving the vetoes, which suppress the original where a lesson contradicts it.

Each is a linear discriminant over frozen features. It tells the cells in which the original is
wrong from those in which it is not known to be, and from the old data. Lacking that data, it takes
the lesson's own photos with the old data's statistics. So it stays near what the lesson showed.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, box_iou

from orthokeep.vision.devices import mixed_precision
from orthokeep.vision.models.pytorch.tensors import Targets
from orthokeep.vision.models.yolo.layout import Maps
from orthokeep.vision.models.yolo.mosaics import REFUTED
from orthokeep.vision.models.yolo.network import Extended

_FAINT, _SURE = 0.1, 0.25  # scores: of a cell that counts at all, and of a detection
_SAME_IOU = 0.6
_INSIDE = 0.8  # of an object's area, within a box that holds it
_OTHERS, _RIDGE = 2.0, 0.02  # in the covariance: the weights of the other cells, and of noise
# Where it starts to fire, on a scale from the old data's mean at 0 to the wrong cells' at 1.
_CUT, _LEAST_CUT = 0.48, 0.25
_TAKEN_OVER = 50  # labels of a known class, from which the student alone detects it better
_GAIN = 20.0  # logits for each such unit
_LOST_ON_THE_WAY = 1.0  # logits, in the class branch's activations
_STOPPED = 0.85  # the share of the lesson's false detections that it should stop
_SPARED = 0.95  # the share of a class's other detections in the lesson that it must leave alone


class _Seen(NamedTuple):
    """The cells in which the original sees something."""

    features: Tensor
    scores: Tensor  # (cells, the original's classes)
    same: Tensor  # (cells, classes + 1): it boxes an object of that class, or last a refuted one
    inside: Tensor  # likewise: its centre lies in one
    holds: Tensor  # likewise: its box holds one, and is larger
    leads: Tensor  # (cells,): how many rows on is the cell that NMS keeps in its place


@torch.no_grad()
def solve_vetoes(
    model: Extended,
    views: Iterable[tuple[Maps, Sequence[Targets]]],
    old_scenes: Iterable[Maps],
    labelled: Mapping[int, int],
    unlabelled: Collection[int],
) -> None:
    """Add what these batches of views ask for. `labelled` has each class's number of objects."""
    each = [one for maps, objects in views for one in _seen(model, maps, objects)]
    seen = _Seen(*map(torch.cat, zip(*each, strict=True)))
    if not (faults := [*_faults(seen, labelled, unlabelled)]):
        return
    mean, covariance = _moments(model, old_scenes)
    scale = covariance.diagonal().sqrt().clamp(min=0.01)
    features = (seen.features.double() - mean) / scale
    old = covariance / scale / scale[:, None] + _RIDGE * torch.eye(len(mean), device=mean.device)
    for classes, wrong, others in faults:
        scores = (seen.scores * classes).amax(1).double()
        middle, spread = _weighted(features[wrong], scores[wrong])
        spread -= middle.outer(middle)
        if (others := others & (scores >= _FAINT)).any():
            spread += _OTHERS * _weighted(features[others], scores[others])[1]
        direction = torch.linalg.solve(old + spread, middle)
        direction /= (direction @ middle).clamp(min=1e-12)
        cut = _cut(features @ direction, scores, wrong, others, seen.leads)
        weight = _GAIN * direction / scale
        model.vetoes.extend(weight[None], -(weight @ mean + _GAIN * cut)[None], classes[None])


def _cut(positions: Tensor, scores: Tensor, wrong: Tensor, others: Tensor, leads: Tensor) -> float:
    """Low enough to stop the lesson's own false detections, unless that would stop others there."""
    cut, sure = _CUT, scores >= _SURE
    if len(cells := (wrong & sure).nonzero()[:, 0]):
        needed = scores[cells].logit(1e-6) - math.log(_SURE / (1 - _SURE)) + _LOST_ON_THE_WAY
        detections, of_cell = (cells + leads[cells]).unique(return_inverse=True)
        each = needed.new_full([len(detections)], math.inf)  # which stops only if all its cells do
        each.scatter_reduce_(0, of_cell, positions[cells] - needed / _GAIN, "amin")
        cut = min(cut, float(each.quantile(1 - _STOPPED)))
    if (others & sure).any():
        cut = max(cut, float(positions[others & sure].quantile(_SPARED)))
    return max(cut, _LEAST_CUT)


def _faults(
    seen: _Seen, labelled: Mapping[int, int], unlabelled: Collection[int]
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each veto: its classes, the cells where they are wrong, and those to leave alone."""
    known = range(seen.scores.shape[1])

    def among(classes: Collection[int]) -> Tensor:
        return torch.tensor([one in classes for one in known], device=seen.scores.device)

    def firing(classes: Tensor, least: float = _FAINT) -> Tensor:
        return (seen.scores * classes).amax(1) >= least

    # An absent class is wrong anywhere. One that has all its labels is wrong off them, or if they
    # are many, is now the student's.
    absent = among({*known} - {*labelled, *unlabelled})
    if (wrong := firing(absent)).any():
        yield absent, wrong, ~wrong
    for label in {*labelled} - {*unlabelled}:
        spared = seen.inside[:, label] & (labelled[label] < _TAKEN_OVER)
        if (wrong := firing(classes := among([label])) & ~spared).any():
            yield classes, wrong, ~wrong
    # Any other class is wrong on a labelled object, unless it is more often around one.
    for label in (*labelled, REFUTED):
        detections = (seen.scores >= _SURE) & (seen.leads == 0)[:, None]
        same, holds = (detections[own[:, label]].sum(0) for own in (seen.same, seen.holds))
        classes = (same > holds * (label != REFUTED)) & among({*unlabelled} - {label})
        if (wrong := seen.same[:, label] & firing(classes)).any():
            yield classes, wrong, ~seen.inside[:, label] & ~wrong


def _seen(model: Extended, maps: Maps, batch: Sequence[Targets]) -> Iterator[_Seen]:
    with mixed_precision(model.room.device):
        cells = model.original_cells(maps)
    features, stride = model.veto_features(maps), model.layout.strides[model.layout.taps[0]]
    for image, (truth, labels) in enumerate(batch):
        scores = cells.logits[image, :, : model.original.nc].sigmoid()
        (chosen,) = (scores.amax(1) >= _FAINT).nonzero().T
        boxes, centres, scores = cells.boxes(image, chosen), cells.centres[chosen], scores[chosen]
        best, classes = scores.max(1)
        leads = kept = batched_nms(boxes, best, classes, _SAME_IOU)
        if len(kept):
            alike = box_iou(boxes, boxes[kept]) * (classes[:, None] == classes[kept])
            leads = kept[alike.argmax(1)] - torch.arange(len(boxes), device=kept.device)
        overlap = box_iou(boxes, truth)
        shared = overlap / (1 + overlap) * (box_area(boxes)[:, None] + box_area(truth))
        same = overlap > _SAME_IOU
        inside = ((centres[:, None] >= truth[:, :2]) & (centres[:, None] <= truth[:, 2:])).all(2)
        holds = (shared > _INSIDE * box_area(truth)) & ~same
        of_class = torch.eye(model.outputs + 1, device=labels.device)[labels]
        same, inside, holds = (own.float() @ of_class > 0 for own in (same, inside, holds))
        column, row = (centres // stride).long().T
        yield _Seen(features[image, :, row, column].T, scores, same, inside, holds, leads)


def _moments(model: Extended, scenes: Iterable[Maps]) -> tuple[Tensor, Tensor]:
    """The mean and the covariance of the features, over all cells."""
    sums, products = [], []
    for maps in scenes:
        rows = model.veto_features(maps).movedim(1, -1).flatten(0, 2)
        sums.append(rows.mean(0).double())
        products.append((rows.T @ rows / len(rows)).double())
    mean = torch.stack(sums).mean(0)
    return mean, torch.stack(products).mean(0) - mean.outer(mean)


def _weighted(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of the rows, and that of their outer products."""
    shares = weights / weights.sum()
    return shares @ rows, (rows.T * shares) @ rows

"""The loss of a lesson's step, and the probe from which the memory is made."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.vision.families.adapter import signed_sum
from orthokeep.vision.families.types import Example, Objects
from orthokeep.vision.families.yolo import boxes as box_branch
from orthokeep.vision.families.yolo.assignment import (
    Patches,
    Shown,
    joined,
    object_loss,
    patches_around,
)
from orthokeep.vision.families.yolo.branch import Output
from orthokeep.vision.families.yolo.network import Extended, letterbox_in

_STILL_ON_OLD = 30.0  # the weight of steering where the old model sees an object
_STILL_ELSEWHERE = 0.1
_BACKGROUND = 1e-4  # a cell's weight in the memory, where that of a sure detection is 1


class _Notes(NamedTuple):
    """What is worked out once for each view. The lists have an entry for each level."""

    objects: Objects  # in the input's pixels, with indices among the added classes
    patches: list[Patches]
    stillness: list[Tensor]  # the weight of any change of the steering, in each cell
    distilled: Tensor  # for each class of the earlier lessons, whether it may lack labels here


def lesson_loss(
    new: Extended, old: Extended, batch: Sequence[Example], dropped: float = 0
) -> Tensor:
    """Find the labelled objects and nothing else, and leave the old model's boxes where they are.

    The original classes' scores need no term, since the branch cannot reach them. Each view
    hides the share `dropped` of the frozen channels.
    """
    by_shape: dict[torch.Size, list[Example]] = {}
    for example in batch:
        by_shape.setdefault(example.inputs[0].shape, []).append(example)
    shown: list[Shown] = []
    scores, steering = [], []
    for group in by_shape.values():
        maps = [torch.cat(own) for own in zip(*(one.inputs[:-1] for one in group), strict=True)]
        maps = [F.dropout2d(own, dropped) for own in maps]
        notes = [_notes(old, example) for example in group]
        outputs = new.branch(maps, noting=not shown)
        with torch.no_grad():
            before = old.branch(maps) if old.added_classes else [None] * len(maps)
        distilled = torch.stack([one.distilled for one in notes])[..., None, None]
        patches = []
        for level, (output, was) in enumerate(zip(outputs, before, strict=True)):
            stillness = torch.cat([one.stillness[level] for one in notes])
            scores.append(_unlabelled_loss(output, was, distilled))
            steering.append((_moved(output, was) * stillness).sum())
            patches.append(joined([one.patches[level] for one in notes], stillness[0].numel()))
        objects = Objects(*map(torch.cat, zip(*(one.objects for one in notes), strict=True)))
        shown.append(Shown(objects, patches, outputs))
    found, weight = object_loss(new.original, shown)
    total = found + torch.stack(scores).sum()
    return total / weight.clamp(min=1) + torch.stack(steering).sum() / len(batch)


def probe(model: Extended, inputs: list[Tensor], boxes: Tensor) -> Tensor:
    """The branch's outputs with random signs, weighted by the model's scores inside `boxes`.

    The new features count too, since nothing depends on them yet before the first lesson.
    """
    boxes, parts = letterbox_in(inputs).to_input(boxes), []
    outputs = model.branch(inputs[:-1])
    for level, output in enumerate(outputs):
        with torch.no_grad():
            best = model.logits(inputs, level, output).amax(1, keepdim=True).sigmoid()
        at = box_branch.grid(best)[..., None, :] * model.strides[level]
        inside = ((at >= boxes[:, :2]) & (at <= boxes[:, 2:])).all(-1).any(-1)
        weights = (best * inside + _BACKGROUND).sqrt()
        parts += [maps * weights for maps in (output.features, *output.logits, *output.steering)]
    return signed_sum(torch.cat([part.flatten() for part in parts]))


@torch.no_grad()
def _notes(old: Extended, example: Example) -> _Notes:
    kept: dict[str, Any] = example.notes
    if "yolo" not in kept:
        inputs, (boxes, classes), first = example.inputs, example.objects, old.original.nc
        added = classes >= first
        boxes = letterbox_in(inputs).to_input(boxes[added])
        patches, seen = [], []
        for level, output in enumerate(old.branch(inputs[:-1])):
            patches.append(patches_around(old.original, level, old.neck(inputs, level), boxes))
            best = old.logits(inputs, level, output).amax(1, keepdim=True).sigmoid()
            seen.append(F.max_pool2d(best, 3, 1, 1))  # A cell's box depends on its neighbours.
        total = torch.stack([one.sum() for one in seen]).sum().clamp(min=1)
        stillness = [_STILL_ON_OLD * one / total + _STILL_ELSEWHERE / one.numel() for one in seen]
        unsure = set(example.unlabelled).difference(classes.tolist())
        distilled = boxes.new_tensor([first + n in unsure for n in range(old.added_classes)])
        kept["yolo"] = _Notes(Objects(boxes, classes[added] - first), patches, stillness, distilled)
    notes: _Notes = kept["yolo"]
    return notes


def _unlabelled_loss(output: Output, was: Output | None, distilled: Tensor) -> Tensor:
    """The cross-entropy with no object anywhere, but for the old model's view of its classes."""
    loss = torch.stack([F.softplus(logits).sum() for logits in output.logits]).sum()
    for logits, before in zip(output.logits, was.logits, strict=True) if was else ():
        loss = loss - (logits[:, : before.shape[1]] * before.sigmoid() * distilled).sum()
    return loss


def _moved(output: Output, was: Output | None) -> Tensor:
    """For each cell, the mean square of the change in steering."""
    changes = output.steering
    if was:
        changes = [now - before for now, before in zip(changes, was.steering, strict=True)]
    return torch.stack([change.square().mean(1, keepdim=True) for change in changes]).sum(0)

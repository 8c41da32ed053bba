"""A YOLO as ONNX graphs: the frozen network, and the heads that `onnx/yolo.py` describes.

The heads are linear in the features. So they are applied to each map first, and only their few
outputs are resampled and pooled. They take the one image with `flatten`, since an index would copy.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from orthokeep.arrays import Named, to_numpy
from orthokeep.core.memory.statistics import RunningStatistics, Statistics
from orthokeep.vision.models import yolo_defaults
from orthokeep.vision.models.cells import EXTRA, STRIDES, decoded, encoded
from orthokeep.vision.models.onnx.learnable import HEAD, Learnable
from orthokeep.vision.models.onnx.tracing import Call, Port, pixels, traced
from orthokeep.vision.models.onnx.yolo import (
    BACKGROUNDS,
    MARGINS,
    OLD_SCENES,
    OVERRULES,
    TAUGHT,
    UNLABELLED,
)
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.models.pytorch.geometry import (
    best_of_their_class,
    distinct,
    grid_of,
    overlap,
    resampled,
)
from orthokeep.vision.models.pytorch.pooling import bells
from orthokeep.vision.models.yolo.backgrounds import clutter, like_the_old_data
from orthokeep.vision.models.yolo.checkpoint import heads
from orthokeep.vision.models.yolo.layout import run
from orthokeep.vision.models.yolo.network import Extended

_MOST_CHANNELS, _MOST_COARSE = 128, 64  # that the heads read of a layer, and of one of stride 32
_LOWEST_ACTIVATION = -0.3  # SiLU's is −0.28
_DAMPING = 0.08  # of the class head, once it has many objects
_ZOOM = (0.6, 1.45)
_CONSIDERED, _MOST_FOUND = 150, 50  # of the dense head's cells, and of its boxes
_PROPOSING, _DISTINCT_IOU = 300, 0.5  # cells
_SAME_CLASS_IOU = 0.5
_TO_RENAME = 0.5  # of the score that the YOLO gives an object
_NEVER = 1e4  # logits
_APART = 1e4  # pixels between the classes' boxes, so that one NMS serves all
_STAND_INS, _BATCH, _OLD_OBJECTS = 48, 8, 100  # pictures, and as how many objects they count


class _Maps(NamedTuple):
    """The frozen network's outputs. Each has the images first, and then the channels."""

    shared: Sequence[Tensor]  # for each of `STRIDES`; the heads read all three everywhere
    own: Sequence[Tensor]  # likewise; only that level of the dense head reads it
    level_boxes: Tensor  # at the cells of those levels
    boxes: Tensor  # at the YOLO's own cells
    logits: Tensor

    @classmethod
    def of(cls, given: Sequence[Tensor]) -> "_Maps":
        return cls(given[:3], given[3:6], *given[6:9])


class _Weights(NamedTuple):
    """The inputs of the graph `head` after the maps. The stored indices are floats."""

    weight: Tensor
    bias: Tensor
    overrules: Tensor
    margins: Tensor
    scores: Tensor
    shifts: Tensor
    taught: Tensor
    solved: Tensor  # the outputs that have a row in the class head
    destinations: Tensor


_STORED = (*HEAD, OVERRULES, MARGINS, "finder.scores", "finder.shifts", TAUGHT)


def learnable_parts(adapter: Predictor, model: Extended) -> Learnable:
    model = _for_export(model)
    image = pixels([7 * model.cell, 9 * model.cell], fixed=False)
    examples = _frozen(model, [image["pixels"].example])
    maps = {f"map{n}": Port(one, range(2, one.ndim)) for n, one in enumerate(examples)}
    given, outputs = _Maps.of(examples), [*BACKGROUNDS, *adapter.classes]
    weights = _unsolved(given, len(outputs))
    ports = {name: Port(torch.from_numpy(weights[name]), [0]) for name in _STORED}
    ports |= {"solved": Port(torch.arange(3), [0])}
    ports |= {"destinations": Port(torch.arange(len(outputs)), [0])}

    def part(work: Any, more: dict[str, Port], names: str) -> Any:
        def on_maps(_: object, own: Sequence[Tensor]) -> Any:
            return work(_Maps.of(own), *own[len(maps) :])

        return traced(Call(None, on_maps), maps | more, names.split())

    graphs = {
        "head": part(_ranked, ports, "ranked_corners ranked_outputs ordered"),
        "cells": part(_cells, {}, "level0 level1 level2 boxes logits centres strides"),
        "described": part(_embeddings, {"boxes": Port(torch.rand(6, 4), [0])}, "features"),
        "proposed": part(_proposals, {}, "boxes"),
    }
    return Learnable.of(
        adapter,
        traced(Call(model, _frozen), image, [*maps]),
        graphs,
        weights,
        outputs=outputs,
        head_damping=_DAMPING,
        mirrors=(0,) if model.mirrors else (),
        zoom=_ZOOM,
        letterbox=(model.room.tolist(), model.cell),
    )


@torch.no_grad()
def stand_in_statistics(model: Extended, classes: int) -> Statistics:
    """Of the old scenes, from random boxes in the made-up pictures that `backgrounds` describes."""
    rng, rows = np.random.default_rng(0), []
    size = [min(side, 320 // model.cell * model.cell) for side in model.room.tolist()]
    for _ in range(_STAND_INS // _BATCH):
        pictures = np.stack([clutter(size[0], size[1], rng) for _ in range(_BATCH)])
        with like_the_old_data(model):
            batch = _frozen(model, [torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255])
        for image in range(_BATCH):
            middles, halves = rng.random((50, 2)) * size, size * rng.uniform(0.1, 0.6, (50, 1)) ** 2
            boxes = torch.from_numpy(np.hstack([middles - halves, middles + halves])).float()
            rows.append(_embeddings(_Maps.of([one[image : image + 1] for one in batch]), boxes))
    features = to_numpy(torch.cat(rows))
    running = RunningStatistics(len(BACKGROUNDS) + classes, features.shape[1])
    running.add(features, np.full(len(features), OLD_SCENES), len(features) // _OLD_OBJECTS)
    return running.statistics()


def _for_export(model: Extended) -> Extended:
    model = deepcopy(model).to(memory_format=torch.contiguous_format)
    for layer in model.modules():
        if hasattr(layer, "forward_split"):  # `chunk` exports as a dozen nodes
            layer.forward = layer.forward_split  # type: ignore[assignment]
    return model


def _unsolved(maps: _Maps, outputs: int) -> Named:
    shared = sum(one.shape[1] for one in maps.shared)
    row = 1, len(STRIDES), shared + maps.own[0].shape[1] + EXTRA
    shapes: list[Any] = [(outputs, shared), outputs, outputs, outputs, row, (*row, 4), 1, 1]
    names = (*_STORED, "finder.objects")
    weights: Named = {
        name: np.zeros(shape, np.float32) for name, shape in zip(names, shapes, strict=True)
    }
    weights[OVERRULES] -= 1
    return weights


def _frozen(model: Extended, given: Sequence[Tensor]) -> list[Tensor]:
    layout, head, hidden = model.layout, heads(model.original)[0], list[Tensor]()
    maps = run(model.original.model[:-1], {-1: given[0]})
    with ExitStack() as hooks:
        for layers in (*head.boxes, *head.classes):
            hook = layers[-1].register_forward_pre_hook(lambda _, inputs: hidden.extend(inputs))
            hooks.enter_context(hook)
        cells = model.cells(maps)
    rows = sorted({*layout.backbone, *layout.levels, *layout.taps})
    boxes, levels = torch.cat([one.all_boxes() for one in cells], 2), len(model.strides)
    sizes = [one.shape[2] * one.shape[3] for one in hidden[:levels]]
    shared, own, level_boxes = [], [], []
    for stride in STRIDES:
        near = _nearest([layout.strides[row] for row in rows], stride)
        most = _MOST_COARSE if stride == STRIDES[-1] else _MOST_CHANNELS
        layers = [(maps[rows[n]], layout.strides[rows[n]]) for n in near]
        shared.append(_features(layers, stride, most))
        level = next(_nearest(model.strides, stride))
        theirs, start = model.strides[level], sum(sizes[:level])
        own.append(
            _features([(one, theirs) for one in hidden[level::levels]], stride, _MOST_CHANNELS)
        )
        placed = boxes[:, :, start : start + sizes[level]].reshape(-1, 4, *hidden[level].shape[2:])
        level_boxes.append(resampled(placed, theirs, stride).flatten(2))
    logits = torch.cat([one.logits.transpose(1, 2) for one in cells], 2)
    return [*shared, *own, torch.cat(level_boxes, 2), boxes, logits]


def _nearest(strides: Sequence[int], wanted: int) -> Iterator[int]:
    gaps = [max(stride / wanted, wanted / stride) for stride in strides]
    return (index for index, gap in enumerate(gaps) if gap == min(gaps))


def _features(maps: Sequence[tuple[Tensor, int]], stride: int, most: int) -> Tensor:
    """The root keeps a few strong activations from outweighing all the others."""
    parts = [resampled(_narrowed(one, most), own, stride) for one, own in maps]
    joined = torch.cat(parts, 1)
    return (joined - _LOWEST_ACTIVATION).relu().sqrt()


def _narrowed(maps: Tensor, most: int) -> Tensor:
    return maps[:, :most] if maps.shape[1] > most else maps


def _cells(maps: _Maps) -> tuple[Tensor, ...]:
    features = []
    for own, stride in zip(maps.own, STRIDES, strict=True):
        shared = (resampled(*pair, stride) for pair in zip(maps.shared, STRIDES, strict=True))
        features.append(torch.cat([*shared, own], 1).flatten(0, 1).flatten(1).T)
    boxes = maps.level_boxes.flatten(0, 1).T
    return *features, boxes, torch.zeros_like(boxes[:, 0]), *grid_of(maps.shared)


def _embeddings(maps: _Maps, boxes: Tensor) -> Tensor:
    return torch.cat([_pooled(*pair, boxes) for pair in zip(maps.shared, STRIDES, strict=True)], 1)


def _pooled(maps: Tensor, stride: int, boxes: Tensor) -> Tensor:
    across, down = bells(maps := maps.flatten(0, 1), stride, boxes)
    return ((maps @ across.T) * down.T).sum(1).T


def _applied(rows: Tensor, maps: Sequence[Tensor], start: int = 0) -> list[Tensor]:
    """(outputs, features) to each map, whose channels are the features from `start` in turn."""
    results = []
    for one in maps:
        own, start = rows[:, start : (end := start + int(one.shape[1]))], end
        results.append((own @ one.flatten(0, 1).flatten(1)).view(1, -1, *one.shape[2:]))
    return results


def _proposals(maps: _Maps) -> Tensor:
    """The YOLO's best boxes of any class, however faint, the surest first."""
    best, cells = F.pad(maps.logits.flatten(0, 1).amax(0), (0, _PROPOSING), value=-_NEVER).topk(
        _PROPOSING
    )
    boxes = maps.boxes.flatten(0, 1)[:, cells * (best > -_NEVER)].T
    return boxes[nms(boxes, best.sigmoid(), _DISTINCT_IOU)]


def _of_the_yolo(maps: _Maps) -> tuple[Tensor, Tensor, Tensor]:
    """There is always one box, since runtimes differ on empty arrays."""
    best = maps.logits.flatten(0, 1).amax(0).sigmoid()
    cells = (best >= best.max().clamp(max=yolo_defaults.LOWEST_SCORE)).nonzero()[:, 0]
    boxes, scores = maps.boxes.flatten(0, 1).index_select(1, cells).T, best[cells]
    outputs = maps.logits.flatten(0, 1).index_select(1, cells).argmax(0)
    kept = nms(boxes + _APART * outputs[:, None].float(), scores, yolo_defaults.SAME_OBJECT_IOU)
    kept = kept[: yolo_defaults.MOST_DETECTIONS]
    return boxes[kept], outputs[kept] + len(BACKGROUNDS), scores[kept]


def _of_the_dense_head(maps: _Maps, weights: _Weights) -> tuple[Tensor, Tensor, Tensor]:
    rows = (
        torch.cat([weights.scores[..., None], weights.shifts], 3).permute(1, 0, 3, 2).flatten(1, 2)
    )
    count, start = rows.shape[1], sum(int(one.shape[1]) for one in maps.shared)
    shared, levels = _applied(rows.flatten(0, 1), maps.shared), []
    for level, stride in enumerate(STRIDES):
        (total,), place = _applied(rows[level], [maps.own[level]], start), level * count
        for part, theirs in zip(shared, STRIDES, strict=True):
            total = total + resampled(part[:, place : place + count], theirs, stride)
        levels.append(total.flatten(0, 1).flatten(1))
    grid = grid_of(maps.shared)
    codes = encoded(maps.level_boxes.flatten(0, 1).T, grid)
    extra = torch.cat([codes, torch.ones_like(codes[:, :1])], 1).T
    each = zip(rows[:, :, -EXTRA:].unbind(), STRIDES, strict=True)
    outputs = torch.cat(levels, 1) + sum(own @ extra * (grid.strides == s) for own, s in each)
    scores, best = outputs[::5].max(0)
    shifts = outputs.gather(0, 5 * best + torch.arange(1, 5)[:, None]).T
    boxes, cells, real = distinct(
        decoded(codes + shifts, grid), scores, _CONSIDERED, _MOST_FOUND, fixed=False
    )
    return boxes, weights.taught.long()[best[cells]], (scores[cells] * real).clamp(max=1.0)


def _ranked(maps: _Maps, *given: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weights, found = _Weights(*given), _of_the_yolo(maps)
    solved, goes_to, count = weights.solved, weights.destinations, found[0].shape[0]
    both = map(torch.cat, zip(found, _of_the_dense_head(maps, weights), strict=True))
    all_boxes, all_outputs, all_scores = both
    each = zip(_applied(weights.weight[solved], maps.shared), STRIDES, strict=True)
    logits = weights.bias[solved] + sum(_pooled(one, stride, all_boxes) for one, stride in each)
    alike = goes_to[solved] == goes_to[all_outputs][:, None]
    leads = logits - logits.where(alike, -_NEVER).amax(1, keepdim=True)  # over the box's own class

    # Any output may overrule one of the dense head's boxes.
    new_boxes, new_outputs = all_boxes[count:], all_outputs[count:]
    against = leads.where(~alike, -_NEVER)[count:].amax(1)
    new_scores = all_scores[count:] * (-against).sigmoid().sqrt()
    new_scores = new_scores * best_of_their_class(new_boxes, new_outputs, new_scores)

    # Only its corrections overrule one of the YOLO's, and what has no label if its class had them.
    boxes, outputs, scores = found[0], goes_to[found[1]], found[2]
    said = weights.overrules.long()[solved]
    taught = (outputs[:, None] == goes_to[weights.taught.long()]).float().sum(1, keepdim=True) > 0
    rivals = (goes_to[said.clamp(min=0)] == outputs[:, None]) & ~alike[:count]
    rivals = rivals | (taught & (solved == UNLABELLED))
    over_the_old = logits - logits[:, OLD_SCENES : OLD_SCENES + 1] - weights.margins[solved]
    against = leads.minimum(over_the_old)[:count].where(rivals, -_NEVER).amax(1)
    scores = scores * (-against).sigmoid()

    # Where both see one object, the surer has it. A new class need not be quite as sure.
    overlaps = overlap(boxes[:, None], new_boxes)
    same = (outputs[:, None] == goes_to[new_outputs]) & (overlaps > _SAME_CLASS_IOU)
    is_new = new_outputs >= len(BACKGROUNDS) + maps.logits.shape[1]
    renamed = is_new & (overlaps > yolo_defaults.SAME_OBJECT_IOU)
    surer = scores[:, None] >= new_scores
    least = (_TO_RENAME * scores).clamp(min=yolo_defaults.THRESHOLD)
    beaten = (same & ~surer) | (renamed & (new_scores >= least[:, None]))
    new_scores = new_scores * ((same & surer).float().sum(0) == 0)
    scores, order = torch.cat([scores * (beaten.float().sum(1) == 0), new_scores]).sort(
        descending=True
    )
    return all_boxes[order], all_outputs[order], scores

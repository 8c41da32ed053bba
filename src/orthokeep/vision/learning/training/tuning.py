"""Training the tuned detector's backbone and pyramid, which are frozen afterwards."""

import math
from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from orthokeep.vision.data import Sample
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.devices import DepthwiseInFloat32, mixed_precision
from orthokeep.vision.learning.optimizers import (
    BATCH_SIZE,
    QUICK,
    WEIGHT_DECAY,
    Muon,
    minimise,
)
from orthokeep.vision.learning.training.mosaics import Mosaics
from orthokeep.vision.models.own.detector import TunedDetector
from orthokeep.vision.models.own.losses import training_loss
from orthokeep.vision.models.own.pyramid import RARE, at_cells, level_outputs
from orthokeep.vision.models.pytorch.geometry import grid_of

_STEPS, _FOR_IMAGES, _FOR_PIXELS = 2400, 500, 320 * 256  # which two cores take in under 30 minutes
_MOST_EPOCHS = 100
_LEAST_STEPS = 150
_RATE = 2e-3
_PRETRAINED_SHARE = 0.3  # of that rate
_WITH_MOSAICS = 0.85  # of the steps. The last ones see whole scenes, as the camera will.


def steps_for(images: int, canvas: Size, *, quick: bool) -> int:
    """More images get more steps, but fewer passes. Large pictures get fewer, for the time."""
    steps = _STEPS * math.sqrt(images / _FOR_IMAGES) * min(_FOR_PIXELS / math.prod(canvas), 1)
    steps = min(steps, _MOST_EPOCHS * images / BATCH_SIZE)
    return max(round(steps * (QUICK if quick else 1)), _LEAST_STEPS)


def tune(detector: TunedDetector, samples: Sequence[Sample], seed: int, *, quick: bool) -> None:
    mosaic_source = Mosaics(detector, samples, seed)
    backbone, pyramid = detector.backbone, detector.pyramid
    total = steps_for(len(samples), mosaic_source.canvas, quick=quick)
    by_class = level_outputs(torch.full([len(detector.classes)], RARE)).to(detector.device)
    nn.ModuleList([backbone, pyramid]).train().requires_grad_()
    for layer in backbone.first_layers():
        layer.eval().requires_grad_(False)
    done = count()

    def next_loss() -> Tensor:
        images, truth = mosaic_source.batch(BATCH_SIZE, mosaics=next(done) < _WITH_MOSAICS * total)
        with mixed_precision(detector.device), DepthwiseInFloat32():
            mixed, for_boxes, for_scores = pyramid(backbone(images))
            scores = at_cells(pyramid.objectness, for_scores), at_cells(by_class, for_scores)
            sides = pyramid.side_logits(for_boxes)
        return training_loss(*scores, sides, grid_of(mixed), truth)

    share = _PRETRAINED_SHARE if backbone.pretrained else 1
    optimizers = [
        *_optimizers(backbone, share * _RATE),
        *_optimizers(nn.ModuleList([pyramid, by_class]), _RATE),
    ]
    minimise(next_loss, optimizers, _RATE, total)
    detector.freeze()


def _optimizers(part: nn.Module, peak: float) -> list[Optimizer]:
    """Muon for the convolutions that mix channels and have no bias, which are the hidden ones."""
    hidden = {
        layer.weight: None
        for layer in part.modules()
        if isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.bias is None
        if layer.weight.requires_grad
    }
    rest = [one for one in part.parameters() if one.requires_grad and one not in hidden]
    groups = [
        {"params": [one for one in rest if one.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [one for one in rest if one.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizers: list[Optimizer] = [AdamW(groups, betas=(0.9, 0.99), fused=True)]
    optimizers += [Muon(hidden, WEIGHT_DECAY)] if hidden else []
    for group in (group for one in optimizers for group in one.param_groups):
        group["peak"] = peak
    return optimizers

"""Learning from a stream of images, one step each, with no learning rate.

The step is sized in the network's outputs instead of its weights. With g the gradient in the
weights and δ the gradient in the outputs, a step of −η·Pg lowers the loss by η·gᵀPg. Setting

    η = rate · ‖δ‖² / gᵀPg

makes that what gradient descent on the outputs themselves would give. The outputs are logits and
log distances, whose scale is the same for every backbone, method and data set.
"""

import copy
from collections.abc import Sequence

import torch

from orthokeep.errors import InputError
from orthokeep.memory.memory import Memory, fitted, header_of
from orthokeep.progress import track
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.detector import Detector
from orthokeep.vision.losses import Loss, image_loss
from orthokeep.vision.memorising import memorise
from orthokeep.vision.model import Model
from orthokeep.vision.views import plain_view

_RATES = (0.1, 4.0)  # for locating and for naming


def with_classes_of(detector: Detector, samples: Sequence[Sample]) -> Detector:
    """A copy that has an output for every class in `samples`."""
    detector = copy.deepcopy(detector)
    detector.add_classes([name for name in class_names(samples) if name not in detector.classes])
    return detector


def learned(model: Model, stream: Sequence[Sample]) -> Model:
    """A new model that has learned `stream`, and whose memory protects that too."""
    detector = with_classes_of(model.detector, stream)
    memory = fitted(model.memory, detector)
    for sample in track(stream, "Learning"):
        loss = image_loss(detector, plain_view(detector, sample))
        if not loss.mean().isfinite():
            raise InputError(f"{sample.image}: the loss is not finite")
        protected_step(detector, memory, loss)
    return Model(detector, memorise(detector, stream, header_of(memory).settings, memory))


def protected_step(detector: Detector, memory: Memory, loss: Loss) -> None:
    learning = {name: p for name, p in detector.named_parameters() if p.requires_grad}
    moves = []
    for term, rate in zip(loss, _RATES, strict=True):
        delta, *found = torch.autograd.grad(
            term.total, [term.outputs, *learning.values()], retain_graph=True, allow_unused=True
        )
        gradients = {name: g for name, g in zip(learning, found, strict=True) if g is not None}
        allowed = memory.project(gradients)
        slope = sum(float((gradients[name] * allowed[name]).sum()) for name in gradients)
        if slope > 0:
            moves.append((allowed, rate * float(delta.square().sum()) / slope))
    with torch.no_grad():
        for direction, size in moves:
            for name, part in direction.items():
                learning[name].sub_(part, alpha=size)

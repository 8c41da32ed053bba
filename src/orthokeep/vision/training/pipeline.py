"""Training a detector on a whole data set."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.optim import AdamW, Optimizer

from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError
from orthokeep.progress import track
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.devices import fast_arithmetic
from orthokeep.vision.families.adapter import Adapter, Solvable
from orthokeep.vision.families.classifier.classifier import Classifier, timm_classifier
from orthokeep.vision.families.detector.backbones import STRIDES, make_backbone
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.head import class_head
from orthokeep.vision.inference.detection import scorer_for
from orthokeep.vision.lesson.steps import learning_parameters
from orthokeep.vision.runtime.scoring import Scores
from orthokeep.vision.training.batches import Batches
from orthokeep.vision.training.muon import Muon

BATCH_SIZE = 8
_EPOCHS = 12
_SMALL_SET_EPOCHS, _SMALL_SET_IMAGES = 60, 8000  # a small set is repeated, up to either limit
_LEAST_STEPS = 200
_WARM_UP = 0.05
_LONGEST_GRADIENT = 5.0
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.2  # a linear layer on fixed features overfits without it
_IMAGE_SIZES = (320, 640)
_SMALL_OBJECT_PIXELS = 16


def fitting_image_size(samples: Sequence[Sample]) -> int:
    """A size at which all but the smallest tenth of the objects are two cells across."""
    shares = [
        math.sqrt((x1 - x0) * (y1 - y0)) / max(sample.size)
        for sample in samples
        for x0, y0, x1, y1 in sample.boxes
    ]
    wanted = np.clip(_SMALL_OBJECT_PIXELS / np.quantile(shares, 0.1), *_IMAGE_SIZES)
    largest = max(max(sample.size) for sample in samples)
    return math.ceil(min(wanted, largest) / STRIDES[-1]) * STRIDES[-1]


def new_detector(samples: Sequence[Sample], backbone: str, image_size: int | None) -> Detector:
    size = image_size or fitting_image_size(samples)
    return Detector(make_backbone(backbone, download=True), class_names(samples), size)


def new_model(
    samples: Sequence[Sample],
    backbone: str,
    image_size: int | None,
    device: torch.device,
    *,
    boxes: bool,
) -> Solvable:
    """A detector, or for images without `boxes` a classifier."""
    if image_size is not None and image_size < STRIDES[-1]:
        raise InputError(f"the image size must be at least {STRIDES[-1]}, not {image_size}")
    if boxes:
        return new_detector(samples, backbone, image_size).to(device)
    if len(classes := class_names(samples)) < 2:
        raise InputError(f"{samples[0].image.parent}: a classifier needs two class folders or more")
    classifier = timm_classifier(backbone, classes, download=True, image_size=image_size)
    classifier.model.to(device)
    return classifier


def steps_for(images: int) -> int:
    seen = max(_EPOCHS * images, min(_SMALL_SET_EPOCHS * images, _SMALL_SET_IMAGES))
    return max(seen // BATCH_SIZE, _LEAST_STEPS)


def fit(
    detector: Solvable, samples: Sequence[Sample], seed: int, steps: int | None = None
) -> Statistics | None:
    """Train. On a frozen backbone the classifier is then solved, which names objects better.

    Returns the statistics that it was solved from.
    """
    if not isinstance(detector, Detector):  # then that layer is all that learns
        tally = class_head.tally_of(detector, samples)
        tally.solve_into(detector._naming_layer, detector._damping)
        return tally.statistics()
    batches = Batches(detector, samples, BATCH_SIZE, seed)
    for _ in training_steps(detector, batches, steps or steps_for(len(samples))):
        pass
    return solve_classifier(detector, batches) if detector.backbone.frozen else None


def solve_classifier(detector: Detector, batches: Batches) -> Statistics:
    tally = class_head.empty_tally(detector, batches.samples)
    for features, truth in batches.each_once():
        class_head.count(detector, tally, features, truth, batches.views)
    tally.solve_into(detector.classifier)
    return tally.statistics()


def training_steps(detector: Detector, source: Batches, steps: int) -> Iterator[int]:
    """Train, yielding the number of each finished step."""
    optimizers, peak = _optimizers(detector)
    smoothing = _LABEL_SMOOTHING if detector.backbone.frozen else 0.0
    batches = iter(source)
    for step in track(range(1, steps + 1), "Training"):
        detector.train()
        with fast_arithmetic(detector.device):
            loss = detector.batch_loss(*next(batches), smoothing).mean()
        if not loss.isfinite():
            raise InputError(f"the loss is not finite at training step {step}")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(detector.parameters(), _LONGEST_GRADIENT)
        done = step / (steps + 1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = peak * min(done / _WARM_UP, 1 - done)
            with fast_arithmetic(detector.device):
                optimizer.step()
        detector.eval().zero_grad()
        yield step


def _optimizers(detector: Detector) -> tuple[list[Optimizer], float]:
    """And their peak learning rate. From scratch, Muon needs far fewer steps than AdamW."""
    rest = learning_parameters(detector)
    if detector.backbone.frozen:
        return [AdamW(rest.values(), weight_decay=_WEIGHT_DECAY, fused=True)], 2e-3
    hidden = [rest.pop(n) for n, p in list(rest.items()) if p.ndim == 4 and ".output." not in n]
    adam = AdamW(rest.values(), weight_decay=_WEIGHT_DECAY, fused=True)
    return [Muon(hidden, _WEIGHT_DECAY), adam], 5e-3


def choose_threshold(detector: Adapter, validation: Sequence[Sample]) -> Scores:
    """Set the detector's threshold, and return the validation scores that it gives."""
    scorer = scorer_for(detector, validation)
    if not isinstance(detector, Classifier):
        detector.threshold = scorer.best_threshold()
    return scorer.scores(detector.threshold)

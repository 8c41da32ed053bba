"""Training a model on a whole data set."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.devices import fast_arithmetic
from orthokeep.vision.families.adapter import Adapter, Solvable, learning_parameters
from orthokeep.vision.families.classifier.classifier import Classifier
from orthokeep.vision.families.detector.backbones import STRIDES, make_backbone
from orthokeep.vision.families.detector.detector import Detector
from orthokeep.vision.head import solving
from orthokeep.vision.inference.detection import scorer_for
from orthokeep.vision.models.memory import check_budget, image_loss
from orthokeep.vision.runtime.scoring import Scores
from orthokeep.vision.training.batches import Batches
from orthokeep.vision.training.loop import descend
from orthokeep.vision.training.muon import Muon

BATCH_SIZE = 8
_EPOCHS = 12
_SMALL_SET_EPOCHS, _SMALL_SET_IMAGES = 60, 8000  # a small set is repeated, up to either limit
_LEAST_STEPS = 200
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.2  # a linear layer on fixed features overfits without it
_IMAGE_SIZES = (320, 640)
_SMALL_OBJECT_PIXELS = 16
_FINE_TUNING_RATE = 1e-3

StepHook = Callable[[Adapter, int], object]


class Trained(NamedTuple):
    adapter: Adapter
    statistics: Statistics | None  # from which its class head was solved
    validation: Scores


@dataclass(frozen=True)
class Recipe:
    """How to train a model of our own. The caller seeds torch."""

    backbone: str
    image_size: int | None
    seed: int  # of the images' order
    device: torch.device
    has_boxes: bool = True  # or else it is a classifier
    steps: int | None = None  # by default, as many as suit the data

    def __post_init__(self) -> None:
        if self.image_size is not None and self.image_size < STRIDES[-1]:
            least = STRIDES[-1]
            raise InputError(f"the image size must be at least {least}, not {self.image_size}")

    def train(
        self,
        samples: Sequence[Sample],
        validation: Sequence[Sample],
        memory: Settings | None = None,
        on_step: StepHook | None = None,
    ) -> Trained:
        """If a `memory` is to be made afterwards, a budget that is too small is refused first."""
        adapter: Adapter
        if self.has_boxes:
            adapter = detector = self.new_detector(samples)
        else:
            adapter = classifier = self.new_classifier(samples)
        if memory:
            check_budget(adapter, samples, memory)
        if self.has_boxes:
            statistics = self._fit_detector(detector, samples, on_step)
        else:
            statistics = _solve_class_head(classifier, samples)
        return Trained(adapter, statistics, _choose_threshold(adapter, validation))

    def untrained(self, samples: Sequence[Sample]) -> Adapter:
        return self.new_detector(samples) if self.has_boxes else self.new_classifier(samples)

    def new_detector(self, samples: Sequence[Sample]) -> Detector:
        size = self.image_size or fitting_image_size(samples)
        backbone = make_backbone(self.backbone, download=True)
        return Detector(backbone, class_names(samples), size).to(self.device)

    def new_classifier(self, samples: Sequence[Sample]) -> Classifier:
        if len(classes := class_names(samples)) < 2:
            folder = samples[0].image.parent
            raise InputError(f"{folder}: a classifier needs two class folders or more")
        classifier = Classifier.from_timm(
            self.backbone, classes, download=True, image_size=self.image_size
        )
        classifier.model.to(self.device)
        return classifier

    def _fit_detector(
        self, detector: Detector, samples: Sequence[Sample], on_step: StepHook | None
    ) -> Statistics | None:
        """On a frozen backbone the class head is then solved, which classifies better."""
        batches = Batches(detector, samples, BATCH_SIZE, self.seed)
        endless = iter(batches)
        smoothing = _LABEL_SMOOTHING if detector.backbone.frozen else 0.0

        def next_loss() -> Tensor:
            with fast_arithmetic(detector.device):
                return detector.batch_loss(*next(endless), smoothing).mean()

        detector.train()
        steps = self.steps or steps_for(len(samples))
        for step in descend(next_loss, *_optimizers(detector), steps):
            if on_step:
                on_step(detector, step)
        if not detector.eval().backbone.frozen:
            return None
        tally = solving.empty_tally(detector, samples)
        for features, truth in batches.each_once():
            solving.count(detector, tally, features, truth, batches.views)
        tally.solve_into(detector.class_head, detector.head_damping)
        return tally.statistics()


def fine_tune(
    adapter: Adapter, samples: Sequence[Sample], validation: Sequence[Sample], seed: int
) -> None:
    """Train the parts that learn of any family's model, from the weights that it has."""
    if adapter.traits.has_boxes:
        rng, schedule = random.Random(seed), adapter.traits.schedule

        def next_loss() -> Tensor:
            batch = rng.choices(samples, k=BATCH_SIZE)
            return torch.stack([image_loss(adapter, sample).mean() for sample in batch]).mean()

        optimizer = AdamW(learning_parameters(adapter).values(), weight_decay=_WEIGHT_DECAY)
        rate = schedule.rate if schedule else _FINE_TUNING_RATE
        for _ in descend(next_loss, [optimizer], rate, steps_for(len(samples))):
            pass
    if (solvable := adapter.solvable()) and adapter.frozen_key:
        _solve_class_head(solvable, samples)
    _choose_threshold(adapter, validation)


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


def steps_for(images: int) -> int:
    seen = max(_EPOCHS * images, min(_SMALL_SET_EPOCHS * images, _SMALL_SET_IMAGES))
    return max(seen // BATCH_SIZE, _LEAST_STEPS)


def _solve_class_head(adapter: Solvable, samples: Sequence[Sample]) -> Statistics:
    tally = solving.tally_of(adapter, samples)
    tally.solve_into(adapter.class_head, adapter.head_damping)
    return tally.statistics()


def _optimizers(detector: Detector) -> tuple[list[Optimizer], float]:
    """And their peak learning rate. From scratch, Muon needs far fewer steps than AdamW."""
    rest = learning_parameters(detector)
    if detector.backbone.frozen:
        return [AdamW(rest.values(), weight_decay=_WEIGHT_DECAY, fused=True)], 2e-3
    hidden = [rest.pop(n) for n, p in list(rest.items()) if p.ndim == 4 and ".output." not in n]
    adam = AdamW(rest.values(), weight_decay=_WEIGHT_DECAY, fused=True)
    return [Muon(hidden, _WEIGHT_DECAY), adam], 5e-3


def _choose_threshold(adapter: Adapter, validation: Sequence[Sample]) -> Scores:
    """Set a detector's threshold, and return the validation scores that it gives."""
    scorer = scorer_for(adapter, validation)
    if adapter.traits.has_boxes:
        adapter.threshold = scorer.best_threshold()
    return scorer.scores(adapter.threshold)

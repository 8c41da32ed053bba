"""Training a model on a whole data set."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.optim import AdamW

from orthokeep.core.memory.settings import Settings
from orthokeep.core.memory.statistics import Statistics
from orthokeep.errors import InputError
from orthokeep.vision import defaults
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.learning import class_head
from orthokeep.vision.learning.memory import check_budget, image_loss
from orthokeep.vision.learning.optimizers import BATCH_SIZE, QUICK, WEIGHT_DECAY, minimise
from orthokeep.vision.learning.training import basic
from orthokeep.vision.learning.training.orientation import looks_overhead
from orthokeep.vision.learning.training.tuning import tune
from orthokeep.vision.models.cells import STRIDES
from orthokeep.vision.models.classifier.classifier import Classifier
from orthokeep.vision.models.own.backbones import LEARN_THROUGHOUT, make_backbone, on_trial
from orthokeep.vision.models.own.basic import BasicDetector
from orthokeep.vision.models.own.detector import TunedDetector
from orthokeep.vision.models.own.embedding import patch_stride_for
from orthokeep.vision.models.protocols import Solvable
from orthokeep.vision.models.pytorch.adapter import Adapter, SolvableAdapter, learning_parameters
from orthokeep.vision.scoring import Scores, scorer_for

_IMAGE_SIZES = (320, 640)
_SMALL_OBJECT_PIXELS = 16
_FINE_TUNING_RATE = 1e-3


class Trained(NamedTuple):
    adapter: Adapter
    statistics: Statistics | None  # from which its class head was solved
    validation: Scores


@dataclass(frozen=True)
class Recipe:
    """How to train a model of our own. The caller seeds torch."""

    backbone: str | None  # by default, the one for this kind of model
    image_size: int | None
    seed: int  # of the images' order
    device: torch.device
    has_boxes: bool = True  # or else it is a classifier
    quick: bool = False  # with a fifth of the steps
    describer: str | None = None  # a name or "none"; by default DINOv2, if there is any download
    overhead: bool | None = None  # by default, as the images look
    mirror: bool = True

    def __post_init__(self) -> None:
        least, most, size = STRIDES[-1], defaults.LARGEST_TO_TRAIN, self.image_size
        if size is not None and not least <= size <= most:
            bound = f"at least {least}" if size < least else f"at most {most}"
            raise InputError(f"the image size must be {bound}, not {size}")

    def train(
        self,
        samples: Sequence[Sample],
        validation: Sequence[Sample],
        memory: Settings | None = None,
    ) -> Trained:
        """If a `memory` is to be made afterwards, a budget that is too small is refused first."""
        adapter = self.untrained(samples)
        if memory:
            check_budget(adapter, samples, memory)
        if isinstance(adapter, TunedDetector):  # A classifier takes no steps.
            tune(adapter, samples, self.seed, quick=self.quick)
        elif isinstance(adapter, BasicDetector):
            steps = round(basic.steps_for(len(samples)) * (QUICK if self.quick else 1))
            basic.fit(adapter, samples, self.seed, steps)
        statistics = _solve_class_head(adapter, samples) if adapter.frozen_key else None
        return Trained(adapter, statistics, _choose_threshold(adapter, validation))

    @property
    def backbone_name(self) -> str:
        usual = defaults.DETECTOR_BACKBONE if self.has_boxes else defaults.CLASSIFIER_BACKBONE
        return self.backbone or usual

    def untrained(self, samples: Sequence[Sample]) -> SolvableAdapter:
        tuned = self.has_boxes and self.backbone not in LEARN_THROUGHOUT
        if not tuned and (self.describer, self.overhead) != (None, None):
            kind = f"the backbone {self.backbone}" if self.has_boxes else "a classifier"
            raise InputError(f"{kind} takes no describer, and no choice of overhead or upright")
        adapter = self.new_detector(samples) if self.has_boxes else self.new_classifier(samples)
        adapter.traits = adapter.traits if self.mirror else replace(adapter.traits, mirrors=())
        return adapter

    def new_detector(self, samples: Sequence[Sample]) -> BasicDetector | TunedDetector:
        size, classes = self.image_size or fitting_image_size(samples), class_names(samples)
        backbone = make_backbone(self.backbone_name, download=True)
        if self.backbone in LEARN_THROUGHOUT:
            return BasicDetector(backbone, classes, size).to(self.device)
        named = self.describer or (defaults.EMBEDDING_BACKBONE if backbone.pretrained else "none")
        describer = None if named == "none" else named
        stride = patch_stride_for(size * _object_size(samples, 0.5))
        detector = TunedDetector(
            backbone, classes, size, describer, download=True, patch_stride=stride
        ).to(self.device)
        overhead = self.overhead
        detector.overhead = looks_overhead(backbone, samples) if overhead is None else overhead
        return detector

    def new_classifier(self, samples: Sequence[Sample]) -> Classifier:
        if len(classes := class_names(samples)) < 2:
            folder = samples[0].image.parent
            raise InputError(f"{folder}: a classifier needs two class folders or more")
        classifier = Classifier.from_timm(
            self.backbone_name, classes, download=True, image_size=self.image_size
        )
        classifier.model.to(self.device)
        with on_trial(self.backbone_name):
            classifier.prepare_images([Image.new("RGB", samples[0].size)])
        return classifier


def fine_tune(
    adapter: Adapter, samples: Sequence[Sample], validation: Sequence[Sample], seed: int
) -> None:
    """Train the parts that learn of any family's model, from the weights that it has."""
    if adapter.traits.has_boxes:
        rng = random.Random(seed)

        def next_loss() -> Tensor:
            batch = rng.choices(samples, k=BATCH_SIZE)
            return torch.stack([image_loss(adapter, sample).mean() for sample in batch]).mean()

        optimizer = AdamW(learning_parameters(adapter).values(), weight_decay=WEIGHT_DECAY)
        minimise(next_loss, [optimizer], _FINE_TUNING_RATE, basic.steps_for(len(samples)))
    if isinstance(adapter, Solvable) and adapter.frozen_key:
        _solve_class_head(adapter, samples)
    _choose_threshold(adapter, validation)


def fitting_image_size(samples: Sequence[Sample]) -> int:
    """A size at which all but the smallest tenth of the objects are two cells across."""
    wanted = np.clip(_SMALL_OBJECT_PIXELS / _object_size(samples, 0.1), *_IMAGE_SIZES)
    largest = max(max(sample.size) for sample in samples)
    return math.ceil(min(wanted, largest) / STRIDES[-1]) * STRIDES[-1]


def _object_size(samples: Sequence[Sample], quantile: float) -> float:
    """As a share of the image's longer side."""
    shares = [
        math.sqrt((x1 - x0) * (y1 - y0)) / max(sample.size)
        for sample in samples
        for x0, y0, x1, y1 in sample.boxes
    ]
    return float(np.quantile(shares, quantile))


def _solve_class_head(adapter: Solvable, samples: Sequence[Sample]) -> Statistics:
    running = class_head.running_statistics(adapter, samples)
    adapter.set_head(running.solved(adapter.head_damping))
    return running.statistics()


def _choose_threshold(adapter: Adapter, validation: Sequence[Sample]) -> Scores:
    """Set a detector's threshold, and return the validation scores that it gives."""
    scorer = scorer_for(adapter, validation)
    if adapter.traits.has_boxes:
        adapter.threshold = scorer.best_threshold()
    return scorer.scores(adapter.thresholds())

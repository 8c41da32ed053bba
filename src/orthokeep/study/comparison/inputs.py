"""Images prepared once for the many runs of a comparison."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from orthokeep.vision.data import Sample
from orthokeep.vision.devices import fast_arithmetic
from orthokeep.vision.families.adapter import Adapter, Detections, Loss
from orthokeep.vision.inference.detection import detect_in
from orthokeep.vision.inference.features import features_of, view_features
from orthokeep.vision.inference.views import view_of
from orthokeep.vision.training.batches import CACHE_BYTES


class Inputs:
    """Keeps a frozen backbone's features, or else the scaled pixels, up to a bound.

    All the detectors given to one `Inputs` must share their image size and their frozen weights.
    """

    def __init__(self) -> None:
        self.cache: dict[Path, list[Tensor]] = {}
        self.nbytes = 0

    def loss(self, detector: Adapter, sample: Sample) -> Loss:
        objects = view_of(detector, sample).objects(detector)
        return detector._terms(self._features(detector, sample), objects)

    @torch.no_grad()
    def detect(self, detector: Adapter, samples: Sequence[Sample]) -> list[Detections]:
        found = []
        for sample in samples:
            # Running a learning backbone again at every evaluation is most of a comparison's time.
            with nullcontext() if detector._frozen_name else fast_arithmetic(detector.device):
                features = self._features(detector, sample)
            found.append(detect_in(detector, [maps.float() for maps in features], sample.size))
        return found

    def _features(self, detector: Adapter, sample: Sample) -> list[Tensor]:
        kept = self.cache.get(sample.image) or self._prepare(detector, sample)
        if detector._frozen_name:
            return [maps.to(detector.device) for maps in kept]
        return features_of(detector, kept)

    def _prepare(self, detector: Adapter, sample: Sample) -> list[Tensor]:
        view = view_of(detector, sample)
        if detector._frozen_name:
            kept = [maps.cpu() for maps in view_features(detector, [view])]
        else:
            kept = [view.pixels()]
        if (nbytes := self.nbytes + sum(tensor.nbytes for tensor in kept)) <= CACHE_BYTES:
            self.cache[sample.image], self.nbytes = kept, nbytes
        return kept

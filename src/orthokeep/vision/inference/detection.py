"""Running a detector on image files."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torchvision.ops import box_area, clip_boxes_to_image

from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.families.adapter import Adapter, Detections
from orthokeep.vision.inference.features import features_of, view_features
from orthokeep.vision.inference.views import Size, box_scale, plain_pixels, view_of
from orthokeep.vision.runtime.scoring import Scorer, Scores


@torch.no_grad()
def image_features(detector: Adapter, image: Image.Image) -> Any:
    return features_of(detector, [plain_pixels(image, detector)])


@torch.no_grad()
def detect_in(detector: Adapter, features: Any, size: Size) -> Detections:
    """Detections before the threshold, in the pixels of the original image of that `size`."""
    boxes, classes, scores = (part.cpu() for part in detector.detect(features))
    boxes = clip_boxes_to_image(boxes / box_scale(size, detector._longer_side(size)), size[::-1])
    order = scores.argsort(descending=True, stable=True)
    shown = order[box_area(boxes)[order] > 0]
    return Detections(boxes[shown], classes[shown], scores[shown])


def detect(detector: Adapter, image: Image.Image) -> Detections:
    return detect_in(detector, image_features(detector, image), image.size)


@torch.no_grad()
def detect_sample(detector: Adapter, sample: Sample) -> Detections:
    return detect_in(detector, view_features(detector, [view_of(detector, sample)]), sample.size)


def scorer_for(detector: Adapter, samples: Sequence[Sample]) -> Scorer:
    found = [detect_sample(detector, sample) for sample in track(samples, "Detecting")]
    return Scorer(detector.classes, samples, found)


def score(detector: Adapter, samples: Sequence[Sample]) -> Scores:
    return scorer_for(detector, samples).scores(detector.threshold)

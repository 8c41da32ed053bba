"""Running a model on images, and scoring it on labelled ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_area, clip_boxes_to_image

from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import Frame, as_array, as_image
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.types import Detections
from orthokeep.vision.inference.features import view_features
from orthokeep.vision.inference.views import box_scale, plain_picture, view_of
from orthokeep.vision.runtime.outputs import class_ids, destinations, is_spare
from orthokeep.vision.runtime.scoring import Scorer, Scores

_SAME_OBJECT_IOU = 0.5


@torch.no_grad()
def detect_in(adapter: Adapter, features: Any, size: Size) -> Detections:
    """Detections before the threshold, in the pixels of the original image of that `size`."""
    boxes, classes, scores = _reported(adapter, features)
    return _tidied(boxes / box_scale(size, adapter.input_side(size)), classes, scores, size)


@torch.no_grad()
def detect(adapter: Adapter, frame: Frame) -> Detections:
    if adapter.traits.scales_frames:  # Copying a camera's frame into a picture takes too long.
        array: Any = as_array(frame)
        boxes, classes, scores = _reported(adapter, adapter.prepare_images([array]))
        return _tidied(boxes, classes, scores, array.shape[1::-1])
    image = as_image(frame)
    return detect_in(adapter, adapter.prepare_images([plain_picture(image, adapter)]), image.size)


def _reported(adapter: Adapter, features: Any) -> Detections:
    """Without the removed classes, and with one box where two merged outputs have one each."""
    boxes, outputs, scores = (part.cpu() for part in adapter.detect(features))
    if not any(map(is_spare, adapter.classes)):
        return Detections(boxes, outputs, scores)
    goes_to = torch.from_numpy(destinations(adapter.classes))
    classes, kept = goes_to[outputs], torch.from_numpy(class_ids(adapter.classes))[outputs] >= 0
    shared = (goes_to.bincount()[classes] > 1).nonzero()[:, 0]
    kept[shared] = False
    kept[shared[batched_nms(boxes[shared], scores[shared], classes[shared], _SAME_OBJECT_IOU)]] = (
        True
    )
    return Detections(boxes[kept], classes[kept], scores[kept])


def _tidied(boxes: Tensor, classes: Tensor, scores: Tensor, size: Size) -> Detections:
    """Within the image, and the surest first."""
    boxes = clip_boxes_to_image(boxes, size[::-1])
    order = scores.argsort(descending=True, stable=True)
    shown = order[box_area(boxes)[order] > 0]
    return Detections(boxes[shown], classes[shown], scores[shown])


@torch.no_grad()
def detect_sample(adapter: Adapter, sample: Sample) -> Detections:
    return detect_in(adapter, view_features(adapter, [view_of(adapter, sample)]), sample.size)


def scorer_for(adapter: Adapter, samples: Sequence[Sample]) -> Scorer:
    found = [detect_sample(adapter, sample) for sample in track(samples, "Detecting")]
    return Scorer(adapter.classes, samples, found)


def score(adapter: Adapter, samples: Sequence[Sample]) -> Scores:
    return scorer_for(adapter, samples).scores(adapter.thresholds())

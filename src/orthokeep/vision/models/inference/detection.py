"""Running a model on images."""

from dataclasses import replace
from typing import Any

import numpy as np

from orthokeep.vision.data import Sample
from orthokeep.vision.data.boxes import Detections, areas, clipped, nms, overlaps
from orthokeep.vision.data.images import Frame, as_array, as_image
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.models.inference.features import view_features
from orthokeep.vision.models.inference.views import box_scale, plain_picture, view_of
from orthokeep.vision.models.outputs import class_ids, destinations, is_spare
from orthokeep.vision.models.protocols import Predictor
from orthokeep.vision.runtime import inference

_SAME_OBJECT_IOU = 0.5


def detect_in(adapter: Predictor, features: Any, size: Size) -> Detections:
    """Detections before the threshold, in the pixels of the original image of that `size`."""
    found, scale = _reported(adapter, features), box_scale(size, adapter.input_side(size))
    return _tidied(replace(found, boxes=found.boxes / scale), size)


def detect(adapter: Predictor, frame: Frame) -> Detections:
    with inference():
        return _detect(adapter, frame)


def _detect(adapter: Predictor, frame: Frame) -> Detections:
    if adapter.traits.scales_frames:  # Copying a camera's frame into a picture takes too long.
        array: Any = as_array(frame)
        return _tidied(_reported(adapter, adapter.prepare_images([array])), array.shape[1::-1])
    image = as_image(frame)
    return detect_in(adapter, adapter.prepare_images([plain_picture(image, adapter)]), image.size)


def _reported(adapter: Predictor, features: Any) -> Detections:
    """Without the removed classes, and with one box where two merged outputs have one each."""
    found = adapter.detections(features)
    if not any(map(is_spare, adapter.classes)):
        return found
    found = found.at(class_ids(adapter.classes)[found.classes] >= 0)
    goes_to = destinations(adapter.classes)
    found = replace(found, classes=(classes := goes_to[found.classes]))
    (shared,) = (np.bincount(goes_to)[classes] > 1).nonzero()
    boxes, classes, kept = found.boxes[shared], classes[shared], np.ones(len(found), bool)
    rivals = (classes[:, None] == classes) & (overlaps(boxes, boxes) > _SAME_OBJECT_IOU)
    kept[np.delete(shared, nms(rivals, found.scores[shared]))] = False
    return found.at(kept)


def _tidied(found: Detections, size: Size) -> Detections:
    """Within the image, and the surest first."""
    boxes, order = clipped(found.boxes, size), np.argsort(-found.scores, kind="stable")
    return replace(found, boxes=boxes).at(order[areas(boxes)[order] > 0])


def detect_sample(adapter: Predictor, sample: Sample) -> Detections:
    with inference():
        return detect_in(adapter, view_features(adapter, [view_of(adapter, sample)]), sample.size)

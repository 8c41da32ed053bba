"""Running a model on images, and scoring it on labelled ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from orthokeep.arrays import Floats, Indices
from orthokeep.progress import track
from orthokeep.vision.data import Sample
from orthokeep.vision.data.images import Frame, as_array, as_image
from orthokeep.vision.data.scaling import Size
from orthokeep.vision.families.base import BaseAdapter
from orthokeep.vision.inference.features import view_features
from orthokeep.vision.inference.views import box_scale, plain_picture, view_of
from orthokeep.vision.runtime.detections import Detections, areas, clipped, unsuppressed
from orthokeep.vision.runtime.outputs import class_ids, destinations, is_spare
from orthokeep.vision.runtime.scoring import Scorer, Scores, overlaps

_SAME_OBJECT_IOU = 0.5


def detect_in(adapter: BaseAdapter, features: Any, size: Size) -> Detections:
    """Detections before the threshold, in the pixels of the original image of that `size`."""
    boxes, classes, scores = _reported(adapter, features)
    return _tidied(boxes / box_scale(size, adapter.input_side(size)), classes, scores, size)


def detect(adapter: BaseAdapter, frame: Frame) -> Detections:
    with adapter.exactly():
        return _detect(adapter, frame)


def _detect(adapter: BaseAdapter, frame: Frame) -> Detections:
    if adapter.traits.scales_frames:  # Copying a camera's frame into a picture takes too long.
        array: Any = as_array(frame)
        boxes, classes, scores = _reported(adapter, adapter.prepare_images([array]))
        return _tidied(boxes, classes, scores, array.shape[1::-1])
    image = as_image(frame)
    return detect_in(adapter, adapter.prepare_images([plain_picture(image, adapter)]), image.size)


def _reported(adapter: BaseAdapter, features: Any) -> Detections:
    """Without the removed classes, and with one box where two merged outputs have one each."""
    found = adapter.detections(features)
    if not any(map(is_spare, adapter.classes)):
        return found
    found = found.at(class_ids(adapter.classes)[found.classes] >= 0)
    goes_to = destinations(adapter.classes)
    boxes, classes, scores = found = found._replace(classes=goes_to[found.classes])
    rivals = (classes[:, None] == classes) & (np.bincount(goes_to)[classes] > 1)
    return found.at(unsuppressed(rivals & (overlaps(boxes, boxes) > _SAME_OBJECT_IOU), scores))


def _tidied(boxes: Floats, classes: Indices, scores: Floats, size: Size) -> Detections:
    """Within the image, and the surest first."""
    boxes, order = clipped(boxes, size), np.argsort(-scores, kind="stable")
    return Detections(boxes, classes, scores).at(order[areas(boxes)[order] > 0])


def detect_sample(adapter: BaseAdapter, sample: Sample) -> Detections:
    with adapter.exactly():
        return detect_in(adapter, view_features(adapter, [view_of(adapter, sample)]), sample.size)


def scorer_for(adapter: BaseAdapter, samples: Sequence[Sample]) -> Scorer:
    found = [detect_sample(adapter, sample) for sample in track(samples, "Detecting")]
    return Scorer(adapter.classes, samples, found)


def score(adapter: BaseAdapter, samples: Sequence[Sample]) -> Scores:
    return scorer_for(adapter, samples).scores(adapter.thresholds())

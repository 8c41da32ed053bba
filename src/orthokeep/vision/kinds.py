"""Matching a model with its kind of data: boxes for a detector, class folders for a classifier."""

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath
from orthokeep.vision.data import DataSet
from orthokeep.vision.families.adapter import Adapter
from orthokeep.vision.families.classifier.classifier import Classifier


def data_for(model: Adapter, data: StrPath) -> DataSet:
    dataset = DataSet(data)
    if dataset.has_boxes and isinstance(model, Classifier):
        raise InputError(f"{data}: has boxes, but a classifier needs a folder for each class")
    if not dataset.has_boxes and not isinstance(model, Classifier):
        raise InputError(f"{data}: found no Pascal VOC, YOLO, COCO or CVAT boxes for a detector")
    return dataset

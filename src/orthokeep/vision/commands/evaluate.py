"""`evaluate`: a model's scores on labelled images."""

from orthokeep.errors import InputError
from orthokeep.io.files import StrPath
from orthokeep.vision.data import DataSet, class_names
from orthokeep.vision.inference.detection import score
from orthokeep.vision.lesson.new_classes import new_classes
from orthokeep.vision.models.loading import ModelSource, open_model
from orthokeep.vision.runtime.scoring import Scores


def evaluate(
    model: ModelSource, data: StrPath, *, split: str | None = None, device: str | None = None
) -> Scores:
    """Score a model on a split: by default test, else validation, else the only one."""
    adapter = open_model(model, device, with_memory=False).adapter
    dataset = DataSet(data).requiring(boxes=adapter.traits.has_boxes)
    samples = dataset.read(split) if split else dataset.testing()
    if not class_names(samples):
        raise InputError(f"{data}: has no labelled object to score against")
    new_classes(adapter.classes, class_names(samples), data)
    return score(adapter, samples)

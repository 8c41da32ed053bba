"""Learning from a stream of images, one step each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from orthokeep.errors import InputError
from orthokeep.memory.memory import fitted, header_of
from orthokeep.progress import track
from orthokeep.vision.data import Sample, class_names
from orthokeep.vision.detector import Detector
from orthokeep.vision.losses import image_loss
from orthokeep.vision.memorising import loss_column, memorise, output_column
from orthokeep.vision.model import Model
from orthokeep.vision.steps import Pupil


def with_classes_of(detector: Detector, samples: Sequence[Sample]) -> Detector:
    """A copy that has an output for every class in `samples`."""
    detector = detector.copy()
    detector.add_classes([name for name in class_names(samples) if name not in detector.classes])
    return detector


def learned(model: Model, stream: Sequence[Sample]) -> Model:
    """A new model that has learned `stream`, and whose memory protects that too."""
    detector = with_classes_of(model.detector, stream)
    pupil = Pupil(detector, fitted(model.memory, detector).project, model.rates)
    for sample in track(stream, "Learning"):
        if not pupil.step(partial(image_loss, sample=sample)):
            raise InputError(f"{sample.image}: the loss is not finite")
    return folded(replace(model, detector=detector), stream)


def folded(model: Model, stream: Sequence[Sample]) -> Model:
    """The model with these images in its memory too."""
    column, settings = (
        loss_column if model.rates else output_column,
        header_of(model.memory).settings,
    )
    return replace(model, memory=memorise(model.detector, stream, settings, column, model.memory))

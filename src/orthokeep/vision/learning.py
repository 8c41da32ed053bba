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
    memory = fitted(model.memory, detector)
    pupil = Pupil(detector, memory.project, model.rates)
    for sample in track(stream, "Learning"):
        if not pupil.step(partial(image_loss, sample=sample)):
            raise InputError(f"{sample.image}: the loss is not finite")
    column = loss_column if model.rates else output_column
    memory = memorise(detector, stream, header_of(memory).settings, column, memory)
    return replace(model, detector=detector, memory=memory)

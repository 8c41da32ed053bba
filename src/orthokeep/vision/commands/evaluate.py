"""The commands that only read a model file: `evaluate` and `inspect`."""

import torch
from typing_extensions import TypedDict

from orthokeep.core.memory.memory import header_of, states_of, statistics_in
from orthokeep.errors import InputError
from orthokeep.io.files import StrPath
from orthokeep.vision.data import class_names
from orthokeep.vision.devices import choose_device
from orthokeep.vision.families.classifier.classifier import Classifier
from orthokeep.vision.inference.detection import score
from orthokeep.vision.kinds import data_for
from orthokeep.vision.lesson.new_images import new_classes
from orthokeep.vision.model import Model, load_detector
from orthokeep.vision.runtime.scoring import Scores


class Description(TypedDict):
    kind: str  # detector or classifier
    classes: list[str]
    backbone: str
    image_size: int
    threshold: float
    method: str
    budget: int | None
    tasks: int
    memory_bytes: int
    layers: dict[str, int]


def evaluate(
    model: StrPath, data: StrPath, *, split: str | None = None, device: str | None = None
) -> Scores:
    """Score a model on a split: by default test, else validation, else the only one."""
    detector = load_detector(model, choose_device(device))
    dataset = data_for(detector, data)
    samples = dataset.read(split) if split else dataset.testing()
    if not class_names(samples):
        raise InputError(f"{data}: has no labelled object to score against")
    new_classes(detector.classes, class_names(samples), data)
    return score(detector, samples)


def inspect(model: StrPath) -> Description:
    """What a model file holds. `layers` gives the bytes of each layer's memory."""
    loaded = Model.load(model, torch.device("cpu"))
    detector, header = loaded.detector, header_of(loaded.memory)
    layers = {name: state.nbytes for name, state in states_of(loaded.memory).items()}
    if statistics := statistics_in(loaded.memory):
        layers["class statistics"] = statistics.nbytes
    return {
        "kind": "classifier" if isinstance(detector, Classifier) else "detector",
        "classes": detector.classes,
        "backbone": loaded.header().backbone,
        "image_size": loaded.header().image_size,
        "threshold": detector.threshold,
        "method": header.settings.method,
        "budget": header.settings.budget,
        "tasks": header.tasks,
        "memory_bytes": loaded.memory.nbytes,
        "layers": layers,
    }

"""The commands that only read a model file: `evaluate`, `predict` and `inspect`."""

from pathlib import Path
from typing import Any

import torch
from typing_extensions import NotRequired, TypedDict

from orthokeep.errors import InputError
from orthokeep.files import StrPath, replacing
from orthokeep.memory.memory import header_of, states_of, statistics_in
from orthokeep.progress import track
from orthokeep.vision.classifier import Classifier
from orthokeep.vision.data import class_names
from orthokeep.vision.devices import choose_device
from orthokeep.vision.images import SUFFIXES, files_in, open_image
from orthokeep.vision.inference import detect, score
from orthokeep.vision.kinds import data_for
from orthokeep.vision.model import Model, load_detector
from orthokeep.vision.scoring import Scores

Prediction = TypedDict(
    "Prediction", {"image": str, "class": str, "score": float, "box": NotRequired[list[float]]}
)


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
    return score(detector, samples)


def predict(
    model: StrPath, source: StrPath, *, out: StrPath | None = None, device: str | None = None
) -> list[Prediction]:
    """Detect objects in an image or a folder of images. `out` is a folder for annotated copies."""
    detector = load_detector(model, choose_device(device))
    source = Path(source)
    paths = files_in(source) if source.is_dir() else [source]
    if not paths:
        raise InputError(f"{source}: has no images")
    if out is not None and Path(out).resolve() == paths[0].parent.resolve():
        raise InputError(f"{out}: annotated copies would replace the images; choose another folder")
    predictions: list[Prediction] = []
    for path in track(paths, "Detecting"):
        image = open_image(path)
        found = detect(detector, image).above(detector.threshold)
        for box, index, confidence in zip(*(part.tolist() for part in found), strict=True):
            name = detector.classes[index]
            predictions.append({"image": path.name, "class": name, "score": round(confidence, 4)})
            if not isinstance(detector, Classifier):
                predictions[-1]["box"] = [round(side, 1) for side in box]
        if out is not None:
            from orthokeep.vision.drawing import annotated  # supervision is slow to import

            name = path.name if path.suffix.lower() in SUFFIXES else f"{path.name}.jpg"
            quality: dict[str, Any] = {} if ".tif" in path.suffix.lower() else {"quality": 90}
            with replacing(Path(out) / name) as temporary:
                annotated(image, found, detector.classes).save(temporary, **quality)
    return predictions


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

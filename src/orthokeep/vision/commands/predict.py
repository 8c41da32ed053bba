"""`predict`: detections in images or a video, and the mass flow that they stand for."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from typing_extensions import NotRequired, TypedDict

from orthokeep.errors import InputError, listing
from orthokeep.io.files import StrPath, replacing
from orthokeep.progress import track
from orthokeep.vision.data.images import SUFFIXES, files_in, open_image
from orthokeep.vision.devices import choose_device
from orthokeep.vision.families.adapter import Adapter, Detections
from orthokeep.vision.families.classifier.classifier import Classifier
from orthokeep.vision.inference.detection import detect
from orthokeep.vision.model import load_detector
from orthokeep.vision.runtime.mass_flow import Detected, Material, mass_flow

_VIDEOS = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}

Prediction = TypedDict(
    "Prediction",
    {
        "image": str,
        "frame": NotRequired[int],
        "class": str,
        "score": float,
        "box": NotRequired[list[float]],
    },
)


class _Look(NamedTuple):
    name: str
    time: float | None  # in a video
    width: int
    found: Detections


def predict(
    model: StrPath, source: StrPath, *, out: StrPath | None = None, device: str | None = None
) -> list[Prediction]:
    """Detect objects in an image, a folder or a video. `out` is a folder for annotated copies."""
    detector = load_detector(model, choose_device(device))
    predictions: list[Prediction] = []
    for number, look in enumerate(_looks(detector, Path(source), out)):
        for box, index, score in zip(*(part.tolist() for part in look.found), strict=True):
            name = detector.classes[index]
            predictions.append({"image": look.name, "class": name, "score": round(score, 4)})
            if not isinstance(detector, Classifier):
                predictions[-1]["box"] = [round(side, 1) for side in box]
            if look.time is not None:
                predictions[-1]["frame"] = number
    return predictions


def weigh(
    model: StrPath,
    source: StrPath,
    masses: Mapping[str, float],
    *,
    crossing: float = 1.0,
    out: StrPath | None = None,
    device: str | None = None,
) -> dict[str, float]:
    """The mean flow in kg/s of each class in `masses`, on a belt that moves to the left.

    Args:
        masses: The kilograms of one object.
        crossing: The seconds that an object takes to cross the frame. A folder's images must be
            that far apart. Of a video, frames that far apart are counted.
    """
    detector = load_detector(model, choose_device(device))
    if isinstance(detector, Classifier):
        raise InputError(f"{model}: is a classifier, and mass flow needs a detector")
    if unknown := [name for name in masses if name not in detector.classes]:
        raise InputError(f"{model}: has no class {unknown[0]!r}, only {listing(detector.classes)}")
    if not all(0 < value < math.inf for value in (crossing, *masses.values())):
        raise InputError("the masses and the crossing time must be numbers above zero")
    frames: list[Detected] = []
    for look in _looks(detector, Path(source), out):
        if look.time is None or look.time + 1e-3 >= len(frames) * crossing:
            names = [detector.classes[index] for index in look.found.classes]
            shares = (look.found.boxes / look.width).tolist()
            frames.append([one for one in zip(names, shares, strict=True) if one[0] in masses])
    flows = list(mass_flow(frames, 1, {name: Material(mass) for name, mass in masses.items()}))
    return {name: sum(one[name].rate for one in flows) / len(flows) / crossing for name in masses}


def _looks(detector: Adapter, source: Path, out: StrPath | None) -> Iterator[_Look]:
    paths = files_in(source) if source.is_dir() else [source]
    if not paths:
        raise InputError(f"{source}: has no images")
    if out is not None and Path(out).resolve() == paths[0].parent.resolve():
        raise InputError(f"{out}: annotated copies would replace the images; choose another folder")
    if source.suffix.lower() in _VIDEOS and not source.is_dir():
        yield from _in_video(detector, source, out)
        return
    for path in track(paths, "Detecting"):
        image = open_image(path)
        found = detect(detector, image).above(detector.threshold)
        if out is not None:
            name = path.name if path.suffix.lower() in SUFFIXES else f"{path.name}.jpg"
            quality: dict[str, Any] = {} if ".tif" in path.suffix.lower() else {"quality": 90}
            with replacing(Path(out) / name) as temporary:
                _annotated(image, found, detector).save(temporary, **quality)
        yield _Look(path.name, None, image.width, found)


def _in_video(detector: Adapter, path: Path, out: StrPath | None) -> Iterator[_Look]:
    from orthokeep.vision.data import video

    with nullcontext() if out is None else video.writing(Path(out) / f"{path.stem}.mp4") as write:
        for time, image in track(video.frames_in(path), "Detecting"):
            found = detect(detector, image).above(detector.threshold)
            if write:
                write(time, _annotated(image, found, detector))
            yield _Look(path.name, time, image.width, found)


def _annotated(image: Image.Image, found: Detections, detector: Adapter) -> Image.Image:
    from orthokeep.vision.runtime.drawing import annotated  # supervision is slow to import

    return annotated(image, found, detector.classes)

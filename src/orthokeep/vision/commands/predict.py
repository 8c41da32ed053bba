"""`predict`: detections in images, a video or a live source, and the mass flow that they show."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any

from PIL import Image
from typing_extensions import NotRequired, TypedDict

from orthokeep.errors import InputError, extra, listing
from orthokeep.io.files import StrPath, beside, replacing
from orthokeep.vision.counting.mass_flow import Detected, Material, mass_flow
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.data.images import USUAL_SUFFIXES
from orthokeep.vision.data.live_names import is_live
from orthokeep.vision.data.sources import Source, SourceFrame, frames_of, is_video
from orthokeep.vision.models.loading import ModelSource, name_of, open_model
from orthokeep.vision.models.model import Model, Threshold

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


def predict(
    model: ModelSource,
    source: Source,
    *,
    out: StrPath | None = None,
    threshold: Threshold = None,
    limit: int | None = None,
    report: Callable[[list[Prediction]], object] | None = None,
    stop: Event | None = None,
    device: str | None = None,
) -> list[Prediction]:
    """Detect objects in an image, a folder, a video, a camera (its number) or a stream (its URL).

    Args:
        out: A folder for annotated copies.
        threshold: The score from which a detection counts, or such scores for some classes by name.
        limit: Stop after so many images or frames.
        report: Is given each frame's predictions as they come. They are then not kept or returned.
        stop: Ends a camera or a stream when it is set.
    """
    loaded = open_model(model, device, with_memory=False)
    if is_live(source) and not (limit or report or stop):
        raise InputError("a camera or a stream has no end; give limit, report or stop")
    predictions: list[Prediction] = []
    for frame, found in _detected(loaded, source, out, threshold, limit, stop):
        own: list[Prediction] = []
        for name, score, box in zip(found.names, found.scores, found.boxes.tolist(), strict=True):
            own.append({"image": frame.name, "class": name, "score": round(float(score), 4)})
            if loaded.adapter.traits.has_boxes:
                own[-1]["box"] = [round(side, 1) for side in box]
            if frame.number is not None:
                own[-1]["frame"] = frame.number
        (report or predictions.extend)(own)
    return predictions


def weigh(
    model: ModelSource,
    source: Source,
    masses: Mapping[str, float],
    *,
    crossing: float = 1.0,
    out: StrPath | None = None,
    threshold: Threshold = None,
    limit: int | None = None,
    stop: Event | None = None,
    device: str | None = None,
) -> dict[str, float]:
    """The mean flow in kg/s of each class in `masses`, on a belt that moves to the left.

    Args:
        masses: The kilograms of one object.
        crossing: The seconds that an object takes to cross the frame. A folder's images must be
            that far apart. Of a video or a stream, frames that far apart are counted.
    """
    loaded, name = open_model(model, device, with_memory=False), name_of(model)
    if not loaded.adapter.traits.has_boxes:
        raise InputError(f"{name}: is a classifier, and mass flow needs a detector")
    if unknown := [one for one in masses if one not in loaded.classes]:
        raise InputError(f"{name}: has no class {unknown[0]!r}, only {listing(loaded.classes)}")
    if not all(0 < value < math.inf for value in (crossing, *masses.values())):
        raise InputError("the masses and the crossing time must be numbers above zero")
    if is_live(source) and not (limit or stop):
        raise InputError("a camera or a stream has no end; give limit or stop")
    counted: list[Detected] = []
    due = 0.0
    for frame, found in _detected(loaded, source, out, threshold, limit, stop):
        if frame.time is None or frame.time + 1e-3 >= due:
            due = ((frame.time or 0) + 1e-3) // crossing * crossing + crossing
            shares = (found.boxes / frame.picture.image.width).tolist()
            counted.append(
                [one for one in zip(found.names, shares, strict=True) if one[0] in masses]
            )
    flows = list(mass_flow(counted, 1, {one: Material(mass) for one, mass in masses.items()}))
    seconds = max(len(flows), 1) * crossing
    return {name: sum(one[name].rate for one in flows) / seconds for name in masses}


def frames(source: Source, *, stop: Event | None = None) -> Iterator[Image.Image]:
    """The frames of any source that `predict` takes, for a loop of your own.

    Of a camera or a stream, each is the newest that has come, and a break is bridged.
    """
    return (frame.picture.image for frame in frames_of(source, stop))


def _detected(
    model: Model,
    source: Source,
    out: StrPath | None,
    threshold: Threshold,
    limit: int | None,
    stop: Event | None,
) -> Iterator[tuple[SourceFrame, Detections]]:
    model.thresholds(threshold)  # a wrong one should not wait for the first frame
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    film = None if out is None else _annotated_video(source, Path(out))
    if film:
        with extra("video"):
            from orthokeep.vision.data.video import writing
    if out is not None:
        with extra("pictures"):
            from orthokeep.vision.data.drawing import annotated  # it is slow to import
    with writing(film) if film else nullcontext() as write:
        for frame in islice(frames_of(source, stop), limit):
            found = model(frame.picture.rgb, threshold=threshold)
            if out is not None:
                drawn = annotated(frame.picture.image, found)
                if write:
                    write(frame.time or 0, drawn)
                else:
                    _save(drawn, Path(out) / frame.name)
            yield frame, found


def _annotated_video(source: Source, out: Path) -> Path | None:
    """Where it goes, if the source is one. A recording never replaces an earlier one."""
    if isinstance(source, int) or is_live(source):
        return beside(out / "live.mp4")
    path = Path(source)
    copies, images = out.resolve(), (path if path.is_dir() else path.parent).resolve()
    inside = path.is_dir() and copies.is_relative_to(images) and any(copies.glob("*"))
    # From a folder above, the copies of a subfolder can land on the images too.
    above = images.is_relative_to(copies) and (images / images.relative_to(copies)).is_dir()
    if inside or above:
        raise InputError(f"{out}: annotated copies would replace the images; choose another folder")
    return out / f"{path.stem}.mp4" if is_video(path) else None


def _save(image: Image.Image, path: Path) -> None:
    quality: dict[str, Any] = {} if ".tif" in path.suffix.lower() else {"quality": 90}
    known = path.suffix.lower() in USUAL_SUFFIXES
    with replacing(path if known else path.with_name(f"{path.name}.jpg")) as temporary:
        image.save(temporary, **quality)

"""`predict`: detections in images, a video or a live source, and the mass flow that they show."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from PIL import Image
from typing_extensions import NotRequired, TypedDict

from orthokeep.errors import InputError, extra, listing
from orthokeep.io.files import StrPath, beside, replacing
from orthokeep.progress import track
from orthokeep.vision.data import accounting
from orthokeep.vision.data.images import USUAL_SUFFIXES, RareImageError, images_in, open_image
from orthokeep.vision.data.live_names import is_live, shown_name
from orthokeep.vision.models.loading import ModelSource, name_of, open_model
from orthokeep.vision.models.model import Model, Threshold
from orthokeep.vision.runtime.found import Found
from orthokeep.vision.runtime.mass_flow import Detected, Material, mass_flow

Source = StrPath | int

_VIDEOS = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
_VIDEOS |= {".3gp", ".asf", ".flv", ".h264", ".m2ts", ".mts", ".ogv", ".ts"}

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


class _Frame(NamedTuple):
    name: str
    time: float | None  # in a video or a stream
    image: Image.Image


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
    for number, (frame, found) in enumerate(_detected(loaded, source, out, threshold, limit, stop)):
        own: list[Prediction] = []
        for name, score, box in zip(found.names, found.scores, found.boxes.tolist(), strict=True):
            own.append({"image": frame.name, "class": name, "score": round(float(score), 4)})
            if loaded.adapter.traits.has_boxes:
                own[-1]["box"] = [round(side, 1) for side in box]
            if frame.time is not None:
                own[-1]["frame"] = number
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
            shares = (found.boxes / frame.image.width).tolist()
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
    return (frame.image for frame in _frames(source, stop))


def _frames(source: Source, stop: Event | None) -> Iterator[_Frame]:
    if isinstance(source, int) or is_live(source):
        with extra("video"):
            from orthokeep.vision.data.live import live_frames
        for time, image in live_frames(str(source), stop):
            yield _Frame(shown_name(str(source)), time, image)
    elif _is_video(path := Path(source)):
        with extra("video"):
            from orthokeep.vision.data.video import frames_in
        for time, image in track(frames_in(path), "Detecting"):
            yield _Frame(path.name, time, image)
    elif path.is_dir():
        yield from _frames_in_folder(path)
    else:
        yield _Frame(path.name, None, open_image(path))


def _frames_in_folder(folder: Path) -> Iterator[_Frame]:
    used = []
    for path in track(images_in(folder), "Detecting"):
        with suppress(RareImageError):
            frame = _Frame(path.name, None, open_image(path))
            used.append(path)
            yield frame
    unused = accounting.without(accounting.files_under(folder, labels=False), used)
    if not used:
        found = accounting.summary_of(folder, unused, "images in subfolders")
        raise InputError(f"{folder}: has no images{found and f' to use. It has {found}'}")
    accounting.warn_of_unused(folder, unused, "in subfolders")


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEOS and not path.is_dir()


def _detected(
    model: Model,
    source: Source,
    out: StrPath | None,
    threshold: Threshold,
    limit: int | None,
    stop: Event | None,
) -> Iterator[tuple[_Frame, Found]]:
    model.thresholds(threshold)  # a wrong one should not wait for the first frame
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1, not {limit}")
    film = None if out is None else _annotated_video(source, Path(out))
    if film:
        with extra("video"):
            from orthokeep.vision.data.video import writing
    if out is not None:
        with extra("pictures"):
            from orthokeep.vision.runtime.drawing import annotated  # it is slow to import
    with writing(film) if film else nullcontext() as write:
        for frame in islice(_frames(source, stop), limit):
            found = model(frame.image, threshold=threshold)
            if out is not None:
                drawn = annotated(frame.image, found)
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
    if out.resolve() == (path if path.is_dir() else path.parent).resolve():
        raise InputError(f"{out}: annotated copies would replace the images; choose another folder")
    return out / f"{path.stem}.mp4" if _is_video(path) else None


def _save(image: Image.Image, path: Path) -> None:
    quality: dict[str, Any] = {} if ".tif" in path.suffix.lower() else {"quality": 90}
    known = path.suffix.lower() in USUAL_SUFFIXES
    with replacing(path if known else path.with_name(f"{path.name}.jpg")) as temporary:
        image.save(temporary, **quality)

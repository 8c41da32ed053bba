"""`predict`: detections in images, a video or a live source."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from threading import Event
from typing import Any

from PIL import Image
from typing_extensions import NotRequired, TypedDict

from orthokeep.errors import InputError, extra
from orthokeep.io.files import StrPath, beside, replacing
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.data.images import USUAL_SUFFIXES
from orthokeep.vision.data.live_names import is_live
from orthokeep.vision.data.sources import Source, SourceFrame, annotated_video, frames_of, is_video
from orthokeep.vision.models.loading import ModelSource, open_model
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
    film = None if out is None else annotated_video(source, Path(out))
    if film and is_live(source):
        film = beside(film)  # A recording never replaces an earlier one.
    elif film and not is_video(Path(str(source))):
        film = None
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


def _save(image: Image.Image, path: Path) -> None:
    quality: dict[str, Any] = {} if ".tif" in path.suffix.lower() else {"quality": 90}
    known = path.suffix.lower() in USUAL_SUFFIXES
    with replacing(path if known else path.with_name(f"{path.name}.jpg")) as temporary:
        image.save(temporary, **quality)

"""The frames of an image, a folder, a video, a camera or a stream."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from orthokeep.errors import InputError, extra
from orthokeep.io.files import StrPath
from orthokeep.progress import track
from orthokeep.vision.data import accounting
from orthokeep.vision.data.images import RareImageError, images_in
from orthokeep.vision.data.live_names import is_live, shown_name
from orthokeep.vision.data.pictures import Picture, Still

Source = StrPath | int

_GAP = 0.5  # seconds between distinct frames
_FROM_A_SHORT_VIDEO = 300  # frames
_THUMBNAIL, _STILL = (64, 48), 6  # of 255: the most that a pixel of it changes if nothing moves

_VIDEOS = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
_VIDEOS |= {".3gp", ".asf", ".flv", ".h264", ".m2ts", ".mts", ".ogv", ".ts"}
_VIDEOS |= {".264", ".265", ".h265", ".hevc", ".mjpeg", ".mjpg"}


class SourceFrame(NamedTuple):
    name: str
    time: float | None  # in a video or a stream
    picture: Picture
    number: int | None = None  # in a video or a stream


def frames_of(source: Source, stop: Event | None) -> Iterator[SourceFrame]:
    if isinstance(source, int) or is_live(source) or is_video(Path(source)):
        name = shown_name(str(source)) if is_live(source) else Path(str(source)).name
        shown = ((time, picture) for time, picture in film_of(source, stop) if picture)
        for number, (time, picture) in enumerate(shown):
            yield SourceFrame(name, time, picture, number)
    elif (path := Path(source)).is_dir():
        yield from _in_folder(path)
    else:
        yield SourceFrame(path.name, None, Still(path))


def film_of(
    source: Source, stop: Event | None, *, quiet: bool = False
) -> Iterator[tuple[float, Picture | None]]:
    """The pictures of a video, a camera or a stream, by their seconds. A lost one gives None."""
    with extra("video"):
        from orthokeep.vision.data import live, video
    if isinstance(source, int) or is_live(source):
        return live.live_frames(str(source), stop)
    frames = video.frames_in(Path(source))
    return frames if quiet else iter(track(frames, "Detecting"))


def _in_folder(folder: Path) -> Iterator[SourceFrame]:
    used = []
    for path in track(images_in(folder), "Detecting"):
        with suppress(RareImageError):
            frame = SourceFrame(path.name, None, Still(path))
            used.append(path)
            yield frame
    unused = accounting.without(accounting.files_under(folder, labels=False), used)
    if not used:
        found = accounting.summary_of(folder, unused, "images in subfolders")
        raise InputError(f"{folder}: has no images{found and f' to use. It has {found}'}")
    accounting.warn_of_unused(folder, unused, "in subfolders")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEOS and not path.is_dir()


def annotated_video(source: Source, out: Path) -> Path:
    """Its place in the folder `out`, which is refused if copies there could replace the source."""
    if isinstance(source, int) or is_live(source):
        return out / "live.mp4"
    path = Path(source)
    copies, images = out.resolve(), (path if path.is_dir() else path.parent).resolve()
    inside = path.is_dir() and copies.is_relative_to(images) and any(copies.glob("*"))
    # From a folder above, the copies of a subfolder can land on the images too.
    above = images.is_relative_to(copies) and (images / images.relative_to(copies)).is_dir()
    if inside or above:
        raise InputError(f"{out}: annotated copies would replace the images; choose another folder")
    return out / f"{path.resolve().stem if path.is_dir() else path.stem}.mp4"


def distinct_frames(
    source: Source, stop: Event | None = None, each: Callable[[SourceFrame], object] = id
) -> Iterator[SourceFrame]:
    """Without the frames of a video or a stream that show little new.

    Those are the ones that follow within half a second, unless the video is short, and the ones in
    which nothing has moved. `each` is given all frames.
    """
    gap, due, last = _GAP, 0.0, None
    if not isinstance(source, int) and not is_live(source) and is_video(Path(source)):
        with extra("video"):
            from orthokeep.vision.data.video import seconds_of
        gap = min(gap, seconds_of(Path(source)) / _FROM_A_SHORT_VIDEO or gap)
    for frame in frames_of(source, stop):
        each(frame)
        if frame.time is None:
            yield frame
        elif frame.time + 1e-3 >= due:
            small = frame.picture.grey(_THUMBNAIL).astype(np.int16)
            if last is None or abs(small - last).max() > _STILL:
                due, last = max(due + gap, frame.time + gap / 2), small
                yield frame

"""The frames of an image, a folder, a video, a camera or a stream."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np
from PIL import Image

from orthokeep.errors import InputError, extra
from orthokeep.io.files import StrPath
from orthokeep.progress import track
from orthokeep.vision.data import accounting
from orthokeep.vision.data.images import RareImageError, images_in, open_image
from orthokeep.vision.data.live_names import is_live, shown_name

Source = StrPath | int

_GAP = 0.5  # seconds between distinct frames
_FROM_A_SHORT_VIDEO = 300  # frames
_THUMBNAIL, _STILL = (64, 48), 8  # of 255: the most that a pixel of it changes if nothing moves

_VIDEOS = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
_VIDEOS |= {".3gp", ".asf", ".flv", ".h264", ".m2ts", ".mts", ".ogv", ".ts"}


class SourceFrame(NamedTuple):
    name: str
    time: float | None  # in a video or a stream
    image: Image.Image
    number: int | None = None  # in a video or a stream


def frames_of(source: Source, stop: Event | None) -> Iterator[SourceFrame]:
    if isinstance(source, int) or is_live(source):
        with extra("video"):
            from orthokeep.vision.data.live import live_frames
        for number, (time, image) in enumerate(live_frames(str(source), stop)):
            yield SourceFrame(shown_name(str(source)), time, image, number)
    elif is_video(path := Path(source)):
        with extra("video"):
            from orthokeep.vision.data.video import frames_in
        for number, (time, image) in enumerate(track(frames_in(path), "Detecting")):
            yield SourceFrame(path.name, time, image, number)
    elif path.is_dir():
        yield from _in_folder(path)
    else:
        yield SourceFrame(path.name, None, open_image(path))


def _in_folder(folder: Path) -> Iterator[SourceFrame]:
    used = []
    for path in track(images_in(folder), "Detecting"):
        with suppress(RareImageError):
            frame = SourceFrame(path.name, None, open_image(path))
            used.append(path)
            yield frame
    unused = accounting.without(accounting.files_under(folder, labels=False), used)
    if not used:
        found = accounting.summary_of(folder, unused, "images in subfolders")
        raise InputError(f"{folder}: has no images{found and f' to use. It has {found}'}")
    accounting.warn_of_unused(folder, unused, "in subfolders")


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEOS and not path.is_dir()


def distinct_frames(source: Source, stop: Event | None = None) -> Iterator[SourceFrame]:
    """Without the frames of a video or a stream that show little new.

    Those are the ones that follow within half a second, unless the video is short, and the ones in
    which nothing has moved.
    """
    gap, due, last = _GAP, 0.0, None
    if not isinstance(source, int) and not is_live(source) and is_video(Path(source)):
        with extra("video"):
            from orthokeep.vision.data.video import seconds_of
        gap = min(gap, seconds_of(Path(source)) / _FROM_A_SHORT_VIDEO or gap)
    for frame in frames_of(source, stop):
        if frame.time is None:
            yield frame
        elif frame.time + 1e-3 >= due:
            small = np.asarray(frame.image.resize(_THUMBNAIL, Image.Resampling.BOX), np.int16)
            if last is None or abs(small - last).max() > _STILL:
                due, last = max(due + gap, frame.time + gap / 2), small
                yield frame

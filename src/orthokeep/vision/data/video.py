"""Reading a video's frames, and writing others at the same times."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

from orthokeep.errors import InputError
from orthokeep.io.files import replacing

_TICK = Fraction(1, 1000)  # seconds
_SHORTFALL = 0.25  # seconds that may be missing at the end, beside two frames


def frames_in(path: Path) -> Iterator[tuple[float, Image.Image]]:
    """Each upright frame, with its seconds since the first."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with path.open("rb") as file, av.open(file, "r") as container:
            if not container.streams.video:
                raise InputError(f"{path}: has no video")
            stream, first, time = container.streams.video[0], None, 0.0
            rate = float(stream.average_rate or stream.guessed_rate or 25)
            for index, frame in enumerate(container.decode(stream)):
                now = index / rate if frame.time is None else frame.time
                first = now if first is None else first
                time = now - first
                yield time, frame.to_image().rotate(frame.rotation, expand=True)
            declared = _seconds_of(container, stream, rate)
    except av.FFmpegError as error:
        raise InputError(f"{path}: cut off, damaged or not a video: {error.strerror}") from error
    if first is None or time + 2 / rate + _SHORTFALL < declared:
        raise InputError(f"{path}: cut off: it ends after {time:.1f} of {declared:.1f} seconds")


def _seconds_of(
    container: av.container.InputContainer, stream: av.VideoStream, rate: float
) -> float:
    if container.format.name == "avi":  # whose duration is worked out from the file's size
        return stream.frames / rate
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    alone = len(container.streams) == 1  # or else the sound may last longer
    return (container.duration or 0) / av.time_base * alone


@contextmanager
def writing(path: Path) -> Iterator[Callable[[float, Image.Image], None]]:
    """H.264 in MP4. The block is given a function that takes a time and a frame."""
    with replacing(path) as temporary, av.open(str(temporary), "w", "mp4") as container:
        stream = container.add_stream("h264", options={"preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.time_base, last = _TICK, -1

        def write(time: float, image: Image.Image) -> None:
            nonlocal last
            if last < 0:
                stream.width, stream.height = (side + side % 2 for side in image.size)
            frame = av.VideoFrame.from_image(image)
            frame.time_base = _TICK
            frame.pts = last = max(round(time / _TICK), last + 1)
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode())

"""Reading a video's frames, and writing others at the same times."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image, ImageOps

from orthokeep.errors import InputError
from orthokeep.io.files import replacing

_TICK = Fraction(1, 1000)  # seconds
_SHORTFALL = 0.25  # seconds that may be missing at the end, beside a frame
_MOST_STRETCH = 8  # of a pixel


def frames_in(path: Path) -> Iterator[tuple[float, Image.Image]]:
    """Each upright frame, with its seconds since the first."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with path.open("rb") as file, av.open(file, "r", metadata_errors="replace") as container:
            if not container.streams.video:
                raise InputError(f"{path}: has no video")
            stream, first, end = container.streams.video[0], None, 0.0
            rate = float(stream.average_rate or stream.guessed_rate or 25)
            count = 0
            for packet in container.demux():  # The sound may last longer, and counts for the end.
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                for frame in packet.decode() if packet.stream is stream else ():
                    assert isinstance(frame, av.VideoFrame)
                    now, count = count / rate if frame.time is None else frame.time, count + 1
                    first, end = now if first is None else first, max(end, now + 1 / rate)
                    yield now - first, upright(frame, stream.sample_aspect_ratio)
            declared = _declared_end(container, stream, rate)
    except av.FFmpegError as error:
        raise InputError(f"{path}: cut off, damaged or not a video: {error.strerror}") from error
    if first is None or end + 1 / rate + _SHORTFALL < declared:
        found, whole = (max(one - (first or 0), 0) for one in (end, declared))
        raise InputError(f"{path}: cut off: it ends after {found:.1f} of {whole:.1f} seconds")


def seconds_of(path: Path) -> float:
    """As the file says, or 0. Whatever is wrong with it is left to `frames_in`."""
    with (
        suppress(OSError, av.FFmpegError),
        path.open("rb") as file,
        av.open(file, "r", metadata_errors="replace") as container,
    ):
        return (container.duration or 0) / av.time_base
    return 0


def _declared_end(
    container: av.container.InputContainer, stream: av.VideoStream, rate: float
) -> float:
    """Or earlier, in a format that counts from its first frame and not from the time 0."""
    if container.format.name == "avi":  # whose duration is worked out from the file's size
        return stream.frames / rate
    return (container.duration or 0) / av.time_base


def upright(frame: av.VideoFrame, pixel_aspect: Fraction | None) -> Image.Image:
    """As a player shows it: with square pixels, and turned or mirrored as the file says."""
    image, aspect = frame.to_image(), float(pixel_aspect or 1)
    if aspect != 1 and 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH:
        image = image.resize((round(image.width * aspect), image.height))
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # (x, y) goes to (ax + cy, bx + dy)
        if abs(b) > abs(a):
            image, a, d = image.transpose(Image.Transpose.TRANSPOSE), c, b
        image = ImageOps.mirror(image) if a < 0 else image
        image = ImageOps.flip(image) if d < 0 else image
    return image


@contextmanager
def writing(path: Path) -> Iterator[Callable[[float, Image.Image], None]]:
    """H.264 in MP4. The block is given a function that takes a time and a frame."""
    # FFmpeg would take what is before a colon in a path for a protocol.
    with (
        replacing(path) as temporary,
        temporary.open("w+b") as file,
        av.open(file, "w", "mp4") as container,
    ):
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

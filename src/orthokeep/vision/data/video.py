"""Reading a video's frames, and writing others at the same times."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from orthokeep.errors import InputError, warn
from orthokeep.io.files import fetched, replacing
from orthokeep.vision.data.images import in_8_bits
from orthokeep.vision.data.pictures import Picture, Pixels
from orthokeep.vision.data.scaling import Size

_TICK = Fraction(1, 1000)  # seconds
_SHORTFALL = 0.25  # seconds that may be missing at the end, beside a frame
_MOST_STRETCH = 8  # of a pixel


def frames_in(path: Path) -> Iterator[tuple[float, Picture]]:
    """Each upright frame, with its seconds since the first."""
    if not fetched(path).is_file():
        raise InputError(f"{path}: no such file")
    try:
        with path.open("rb") as file, av.open(file, "r", metadata_errors="replace") as container:
            if not container.streams.video:
                raise InputError(f"{path}: has no video")
            stream, first, end = container.streams.video[0], None, 0.0
            rate = float(stream.average_rate or stream.guessed_rate or 25)
            count, decoder = 0, Decoder(stream, path)
            for packet in container.demux():  # The sound may last longer, and counts for the end.
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
                for frame in decoder.frames(packet) if packet.stream is stream else ():
                    now, count = count / rate if frame.time is None else frame.time, count + 1
                    first, end = now if first is None else first, max(end, now + 1 / rate)
                    yield now - first, decoder.picture(frame)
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


class Decoder:
    """Of one stream. It passes over a damaged frame."""

    def __init__(self, stream: av.VideoStream, source: object) -> None:
        self._source, self._damaged = source, 0
        aspect = float(stream.sample_aspect_ratio or 1)
        self._aspect = aspect if 1 / _MOST_STRETCH <= aspect <= _MOST_STRETCH else 1
        self._converters = defaultdict[tuple[str, Size], VideoReformatter](VideoReformatter)

    def frames(self, packet: av.Packet[Any]) -> list[av.VideoFrame]:
        try:
            return [one for one in packet.decode() if isinstance(one, av.VideoFrame)]
        except (av.InvalidDataError, av.PatchWelcomeError, av.ArgumentError):
            if not self._damaged:
                warn(f"{self._source}: has damaged frames, which are skipped")
            self._damaged += 1
            return []

    def picture(self, frame: av.VideoFrame) -> Picture:
        return _VideoPicture(frame, self._aspect, self._converters)


class _VideoPicture(Picture):
    """As a player shows it: turned or mirrored as the file says."""

    def __init__(
        self,
        frame: av.VideoFrame,
        aspect: float,
        converters: Mapping[tuple[str, Size], VideoReformatter],
    ) -> None:
        self._frame, self._converters, (a, b, c, d) = frame, converters, (1, 0, 0, 1)
        if matrix := frame.side_data.get("DISPLAYMATRIX"):  # (x, y) goes to (ax + cy, bx + dy)
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        self._turned = abs(b) > abs(a)
        self._steps = [-1 if one < 0 else 1 for one in ((b, c) if self._turned else (d, a))]
        self.size = self._as_stored((round(frame.width * aspect), frame.height))

    @cached_property
    def rgb(self) -> Pixels:
        return self._converted("rgb24", self.size, "BILINEAR")

    def grey(self, size: Size) -> Pixels:
        return self._converted("gray", size, "AREA")

    @cached_property
    def _shallow(self) -> av.VideoFrame:
        """A thermal camera's, in 8 bits as its images would be."""
        if not self._frame.format.name.startswith("gray16"):
            return self._frame
        return av.VideoFrame.from_ndarray(in_8_bits(self._frame.to_ndarray()), "gray")

    def _as_stored(self, size: Size) -> Size:
        return size[::-1] if self._turned else size

    def _converted(self, kind: str, size: Size, scaling: str) -> Pixels:
        converter = self._converters[kind, size]
        frame = converter.reformat(
            self._shallow, *self._as_stored(size), kind, interpolation=scaling
        )
        pixels: Any = frame.to_ndarray()
        pixels = pixels.swapaxes(0, 1) if self._turned else pixels
        return pixels[:: self._steps[0], :: self._steps[1]]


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

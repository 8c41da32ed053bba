"""Frames from a camera or a network stream: always the newest, over any break."""

import sys
import time
from collections.abc import Iterator
from fractions import Fraction
from threading import Condition, Event, Thread
from urllib.parse import urlsplit

import av
from PIL import Image

from orthokeep.errors import InputError, warn
from orthokeep.vision.data.live_names import shown_name
from orthokeep.vision.data.video import upright

TIMEOUT_SECONDS = 10.0  # without a frame, after which the connection counts as broken
RETRY_SECONDS = (0.5, 10.0)  # the first wait before connecting again, and the longest
_WAKING_SECONDS = 0.1
_SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "srt", "tcp", "udp")
# A playlist from the network must not name local files.
_PROTOCOLS = ",".join([*_SCHEMES, "tls", "crypto", "httpproxy"])
_CAMERAS = {"darwin": ("avfoundation", "{}:none"), "win32": ("vfwcap", "{}")}


def live_frames(
    source: str | int, stop: Event | None = None
) -> Iterator[tuple[float, Image.Image]]:
    """Each frame with its seconds since the first, until `stop` is set.

    Frames that come while the caller is busy are dropped. A source that cannot be opened is an
    error at first, and is tried again for ever once it has given a frame. A URL of a video file
    ends with that file, and loses no frame.
    """
    reader = _Reader(source)
    reader.start()
    try:
        while not (stop and stop.is_set()):
            with reader.changed:
                reader.changed.wait_for(reader.has_news, _WAKING_SECONDS)
                newest, notices, ended = reader.newest, reader.notices, reader.ended
                reader.newest, reader.notices = None, []
                reader.changed.notify_all()
            for notice in notices:
                warn(notice)
            if newest:
                seconds, frame, aspect = newest
                yield seconds, upright(frame, aspect)
            elif reader.error:
                raise reader.error
            elif ended:
                return
    finally:
        reader.closed.set()
        reader.join(1.0)  # a blocked read ends only at its timeout


class _Reader(Thread):
    """Decodes all the time, so that no queue builds up in the network or in the driver."""

    def __init__(self, source: str | int) -> None:
        super().__init__(daemon=True)
        self.source, self.shown = str(source), shown_name(source)
        if not self.source.isdigit() and urlsplit(self.shown).scheme not in _SCHEMES:
            raise InputError(f"{self.shown}: a stream's URL starts with {', '.join(_SCHEMES)}")
        self.changed, self.closed = Condition(), Event()
        self.newest: tuple[float, av.VideoFrame, Fraction | None] | None = None
        self.notices: list[str] = []
        self.error: Exception | None = None
        self.ended = self.broken = self.is_file = False
        self.first: float | None = None

    def has_news(self) -> bool:
        return bool(self.newest or self.notices or self.ended)

    def run(self) -> None:
        try:
            self._read_for_ever()
        except Exception as error:  # it is raised in the caller's thread
            self.error = error
        with self.changed:
            self.ended = True
            self.changed.notify_all()

    def _read_for_ever(self) -> None:
        wait = RETRY_SECONDS[0]
        while not self.closed.is_set():
            try:
                self._read()
                cause = "it ended"
                if self.is_file or self.closed.is_set():
                    return
            except av.FFmpegError as error:
                cause = "no answer" if isinstance(error, av.ExitError) else str(error.strerror)
            if self.first is None or self.is_file:
                raise InputError(f"{self.shown}: cannot be read: {cause}")
            if not self.broken:
                wait, self.broken = RETRY_SECONDS[0], True
                self._tell(f"{self.shown}: lost ({cause}); trying again")
            self.closed.wait(wait)
            wait = min(2 * wait, RETRY_SECONDS[1])

    def _read(self) -> None:
        with self._opened() as container:
            if not container.streams.video:
                raise InputError(f"{self.shown}: has no video")
            self.is_file = bool(container.duration) and self.source.startswith("http")
            for frame in container.decode(video=0):
                if self.closed.is_set():
                    return
                self._offer(frame, container.streams.video[0].sample_aspect_ratio)

    def _opened(self) -> av.container.InputContainer:
        if self.source.isdigit():
            driver, device = _CAMERAS.get(sys.platform, ("v4l2", "/dev/video{}"))
            return av.open(device.format(self.source), format=driver, timeout=TIMEOUT_SECONDS)
        options = {"protocol_whitelist": _PROTOCOLS, "rtsp_flags": "prefer_tcp"}
        return av.open(
            self.source,
            container_options=options,
            metadata_errors="replace",
            timeout=TIMEOUT_SECONDS,
        )

    def _offer(self, frame: av.VideoFrame, aspect: Fraction | None) -> None:
        now = frame.time if self.is_file and frame.time is not None else time.monotonic()
        self.first = now if self.first is None else self.first
        if self.broken:
            self.broken = False
            self._tell(f"{self.shown}: is back")
        with self.changed:
            while self.is_file and self.newest and not self.closed.is_set():
                self.changed.wait(_WAKING_SECONDS)
            self.newest = now - self.first, frame, aspect
            self.changed.notify_all()

    def _tell(self, notice: str) -> None:
        with self.changed:
            self.notices.append(f"{notice}, at {time.strftime('%H:%M:%S')}")
            self.changed.notify_all()

"""Frames from a camera or a network stream: always the newest, over any break."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from threading import Condition, Event, Thread
from typing import Any
from urllib.parse import urlsplit

import av

from orthokeep.errors import InputError, warn
from orthokeep.vision.data.live_names import shown_name
from orthokeep.vision.data.pictures import Picture
from orthokeep.vision.data.video import Decoder

TIMEOUT_SECONDS = 10.0  # without a frame, after which the connection counts as broken
RETRY_SECONDS = (0.5, 10.0)  # the first wait before connecting again, and the longest
_WAKING_SECONDS = 0.1
_SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "tcp", "udp")
# A playlist from the network must not name local files.
_PROTOCOLS = ",".join([*_SCHEMES, "tls", "crypto", "httpproxy"])
_CAMERAS: dict[str, tuple[str, str, dict[str, str]]] = {
    "darwin": ("avfoundation", "{}:none", {"framerate": "30"}),  # Few have its default of 29.97.
    "win32": ("vfwcap", "{}", {}),
}
_UNSTAMPED = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes up their times.
_ENDED = "it ended"
_MOST_DRIFT = 5.0  # seconds between a stream's clock and ours


def live_frames(
    source: str | int, stop: Event | None = None
) -> Iterator[tuple[float, Picture | None]]:
    """Each frame with its seconds since the first, until `stop` is set.

    Frames that come while the caller is busy are dropped. A source that cannot be opened is an
    error at first, and is tried again for ever once it has given a frame. While it is lost, the
    time goes on with no picture. A URL of a video file ends with that file, and loses no frame.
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
                yield newest
            elif reader.error:
                raise reader.error
            elif ended:
                return
            elif reader.broken:
                yield reader.clock.now(), None
    finally:
        reader.closed.set()
        reader.join(1.0)  # a blocked read ends only at its timeout


class _Clock:
    """Seconds since the first frame. It follows the source's stamps while they keep time."""

    def __init__(self) -> None:
        self.started, self._start, self._last = False, 0.0, 0.0
        self.connected(follows_stamps=False)

    def connected(self, *, follows_stamps: bool) -> None:
        self._offset: float | None = None
        self._follows_stamps = follows_stamps

    def now(self) -> float:
        self._last = max(self._last, time.monotonic() - self._start)
        return self._last

    def at(self, stamp: float | None) -> float:
        if not self.started:
            self.started, self._start = True, time.monotonic()
        own = time.monotonic() - self._start
        if stamp is None:
            return self.now()
        if self._offset is None:
            self._offset = own * (not self._follows_stamps) - stamp
        elif abs(stamp + self._offset - own) > _MOST_DRIFT and not self._follows_stamps:
            self._offset = own - stamp
        self._last = max(self._last, stamp + self._offset)
        return self._last


def _packets(
    container: av.container.InputContainer, stream: av.VideoStream
) -> Iterator[av.Packet[Any] | None]:
    """None while a driver has no frame yet, as macOS's says between any two."""
    while True:
        try:
            yield from container.demux(stream)
            return
        except av.BlockingIOError:
            time.sleep(0.005)
            yield None


class _Reader(Thread):
    """Decodes all the time, so that no queue builds up in the network or in the driver."""

    def __init__(self, source: str | int) -> None:
        super().__init__(daemon=True)
        self.source, self.shown = str(source), shown_name(source)
        if not self.source.isdigit() and urlsplit(self.shown).scheme not in _SCHEMES:
            raise InputError(f"{self.shown}: a stream's URL starts with {', '.join(_SCHEMES)}")
        self.changed, self.closed = Condition(), Event()
        self.newest: tuple[float, Picture] | None = None
        self.notices: list[str] = []
        self.error: Exception | None = None
        self.ended = self.broken = self.is_file = False
        self.clock = _Clock()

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
                cause = self._read()
                if (
                    self.is_file and self.clock.started and cause == _ENDED
                ) or self.closed.is_set():
                    return
            except av.FFmpegError as error:
                cause = "no answer" if isinstance(error, av.ExitError) else str(error.strerror)
            if not self.clock.started or self.is_file:
                raise InputError(f"{self.shown}: cannot be read: {cause}")
            if not self.broken:
                wait, self.broken = RETRY_SECONDS[0], True
                self._tell(f"{self.shown}: lost ({cause}); trying again")
            self.closed.wait(wait)
            wait = min(2 * wait, RETRY_SECONDS[1])

    def _read(self) -> str:
        """Returns why it stopped."""
        with self._opened() as container:
            if not container.streams.video:
                return "it has no video"
            self.is_file = bool(container.duration) and self.source.startswith("http")
            stream, stamped = container.streams.video[0], container.format.name not in _UNSTAMPED
            decoder, last = Decoder(stream, self.shown), time.monotonic()
            self.clock.connected(follows_stamps=self.is_file)
            for packet in _packets(container, stream):
                for frame in decoder.frames(packet) if packet else ():
                    self._offer(
                        self.clock.at(frame.time if stamped else None), decoder.picture(frame)
                    )
                    last = time.monotonic()
                if self.closed.is_set() or time.monotonic() - last > TIMEOUT_SECONDS:
                    return "no frame comes"
        return _ENDED

    def _opened(self) -> av.container.InputContainer:
        if self.source.isdigit():
            driver, device, own = _CAMERAS.get(sys.platform, ("v4l2", "/dev/video{}", {}))
            return av.open(
                device.format(self.source),
                format=driver,
                container_options=own,
                timeout=TIMEOUT_SECONDS,
            )
        options = {"protocol_whitelist": _PROTOCOLS, "rtsp_flags": "prefer_tcp"}
        return av.open(
            self.source,
            container_options=options,
            metadata_errors="replace",
            timeout=TIMEOUT_SECONDS,
        )

    def _offer(self, seconds: float, picture: Picture) -> None:
        if self.broken:
            self.broken = False
            self._tell(f"{self.shown}: is back")
        with self.changed:
            while self.is_file and self.newest and not self.closed.is_set():
                self.changed.wait(_WAKING_SECONDS)
            self.newest = seconds, picture
            self.changed.notify_all()

    def _tell(self, notice: str) -> None:
        with self.changed:
            self.notices.append(f"{notice}, at {time.strftime('%H:%M:%S')}")
            self.changed.notify_all()

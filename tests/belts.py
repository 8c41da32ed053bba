"""Films of a belt whose objects are known, and a detector of them that needs no training."""

import itertools
import shutil
import subprocess
import time
from contextlib import suppress
from threading import Event, Thread

import av
import numpy as np
import pytest
from brokers import free_port, until
from PIL import Image

from orthokeep.vision.data import video
from orthokeep.vision.data.boxes import Detections

WIDTH, HEIGHT = 160, 120
CLASSES = ["bar", "disc"]  # which are red and green
MEDIAMTX = shutil.which("mediamtx")
needs_mediamtx = pytest.mark.skipif(not MEDIAMTX, reason="MediaMTX is not installed")


def strip(names, seed=0):
    """The belt is empty for a frame's length at both ends. No two objects share a column."""
    rng = np.random.default_rng(seed)
    lefts = WIDTH + np.cumsum(rng.integers(34, 60, len(names)))
    pixels = rng.integers(20, 70, (HEIGHT // 4, (lefts[-1] + WIDTH) // 4 + 12, 1), np.uint8)
    pixels = pixels.repeat(4, 0).repeat(4, 1).repeat(3, 2)
    for name, left in zip(names, lefts, strict=True):
        top, side = rng.integers(5, HEIGHT - 35), rng.integers(18, 28)
        pixels[top : top + side, left : left + side] = np.eye(3)[CLASSES.index(name)] * 250
    return pixels


def film(pixels, fps, speeds=(0.6,)):
    """Times and frames, until all has passed. Each speed, in frames' lengths, lasts a second."""
    place = 0.0
    for number in itertools.count():
        yield number / fps, pixels[:, max(round(place), 0) :][:, :WIDTH]
        if (place := place + WIDTH * speeds[number // fps % len(speeds)] / fps) > (
            pixels.shape[1] - WIDTH
        ):
            return


def saved(path, frames):
    with video.writing(path) as write:
        for seconds, pixels in frames:
            write(seconds, Image.fromarray(pixels))
    return path


def detect(frame, classes=CLASSES, **_):
    pixels, boxes, ids = np.asarray(frame).astype(int), [], []
    upright = pixels.shape[0] < pixels.shape[1]
    for index in range(len(CLASSES)):
        own = pixels[..., index] - pixels[..., 2] > 120
        own = own if upright else own.T
        for x0, x1 in np.flatnonzero(np.diff(own.any(0), prepend=0, append=0)).reshape(-1, 2):
            rows = np.flatnonzero(own[:, x0:x1].any(1))
            box = np.array([x0, rows[0], x1, rows[-1] + 1], float)
            boxes.append(box if upright else box[[1, 0, 3, 2]])
            ids.append(index)
    return Detections(np.reshape(boxes, (-1, 4)), np.array(ids, int), np.ones(len(ids)), classes)


class RtspCamera:
    """A real server on loopback, to which a thread sends a belt's film as it runs."""

    def __init__(self, folder):
        self.url, self.config = f"rtsp://127.0.0.1:{(port := free_port())}/belt", folder / "mtx.yml"
        self.config.write_text(
            f"{{logLevel: error, rtspAddress: '127.0.0.1:{port}', rtspTransports: [tcp], "
            "rtmp: false, hls: false, webrtc: false, srt: false, paths: {belt: {}}}"
        )
        self.start()

    def start(self):
        self.server = subprocess.Popen([MEDIAMTX, self.config], cwd=self.config.parent)
        self.sending, self.stop = Event(), Event()
        self.thread = Thread(target=self._send, daemon=True)
        self.thread.start()
        until(self.sending.is_set)

    def _send(self):
        while not self.stop.wait(0.1):
            with (
                suppress(av.FFmpegError),
                av.open(self.url, "w", "rtsp", {"rtsp_transport": "tcp"}) as container,
            ):
                options = {"tune": "zerolatency", "g": "5"}
                stream = container.add_stream("h264", 10, options, width=WIDTH, height=HEIGHT)
                start = time.monotonic()
                for number, (due, pixels) in enumerate(film(strip(CLASSES * 200), 10)):
                    frame = av.VideoFrame.from_image(Image.fromarray(pixels))
                    frame.pts = number
                    container.mux(stream.encode(frame))
                    self.sending.set()
                    if self.stop.wait(start + due - time.monotonic()):
                        return

    def close(self):
        self.stop.set()
        self.thread.join()
        self.server.kill()
        self.server.wait()

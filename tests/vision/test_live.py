"""Cameras and streams, against a server on loopback."""

import json
import signal
import socket
import subprocess
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from itertools import islice, pairwise
from threading import Event, Thread

import av
import pytest
from belts import RtspCamera, detect, needs_mediamtx
from brokers import until
from PIL import Image

from orthokeep import InputError, vision
from orthokeep.vision.data import live, video
from orthokeep.vision.data.live_names import is_live
from orthokeep.vision.models.model import Model


class Camera(ThreadingHTTPServer):
    """Motion JPEG, as IP cameras send it. Each frame is a shade lighter than the last."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/video"
        self.sent, self.connections, self.picture, self.file = 0, 0, None, None
        self.hang_up, self.stall, self.damaged = Event(), Event(), ()

    def frame(self):
        self.sent += 1
        if self.sent in self.damaged:
            return b"\xff\xd8" + bytes(500) + b"\xff\xd9"
        image = self.picture or Image.new("RGB", (96, 64), (min(self.sent, 255),) * 3)
        image.save(jpeg := BytesIO(), "JPEG", quality=95)
        return jpeg.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        camera.connections += 1
        self.send_response(200)
        if camera.file:
            self.send_header("Content-Length", len(camera.file))
            self.end_headers()
            self.wfile.write(camera.file)
            return
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for _ in range(3000):
            jpeg = camera.frame()
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            try:
                self.wfile.write(head.encode() + jpeg + b"\r\n")
            except OSError:
                return
            time.sleep(0.02)
            if camera.hang_up.is_set() or camera.stall.is_set():
                disable_output = 30 * camera.stall.is_set()
                camera.hang_up.clear()
                camera.stall.clear()
                return time.sleep(disable_output)

    def log_message(self, *_):
        pass


@pytest.fixture
def camera(monkeypatch):
    monkeypatch.setattr(live, "RETRY_SECONDS", (0.01, 0.05))
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Camera() as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_slow_caller_gets_new_frames_and_not_a_backlog(camera):
    shades = []
    for frame in islice(vision.frames(camera.url), 3):
        shades.append(frame.getpixel((0, 0))[0])
        wanted = camera.sent + 30
        while camera.sent < wanted:
            time.sleep(0.01)
    assert shades[2] - shades[0] > 20


@pytest.mark.parametrize("fault", ["hang_up", "stall"])
def test_it_connects_again(camera, fault, monkeypatch, recwarn):
    monkeypatch.setattr(live, "TIMEOUT_SECONDS", 3.0)
    for number, _ in enumerate(islice(vision.frames(camera.url), 500)):
        if number == 0:
            getattr(camera, fault).set()
        if any("is back" in str(one.message) for one in recwarn):
            break
    lost, back = (str(one.message) for one in recwarn if camera.url in str(one.message))
    assert ("trying again" in lost, "is back" in back, camera.connections) == (True, True, 2)


def test_a_damaged_frame_does_not_drop_the_connection(camera):
    camera.damaged = range(40, 2000, 10)
    with pytest.warns(UserWarning, match="has damaged frames"):
        next(one for one in vision.frames(camera.url) if camera.sent > 150)
    assert camera.connections == 1


def test_a_connection_that_has_only_sound_is_tried_again(camera, recwarn):
    with wave.open(sound := BytesIO(), "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(8000))
    frames = live.live_frames(camera.url)
    next(frames)
    camera.file = sound.getvalue()
    camera.hang_up.set()
    next(one for one in frames if camera.connections > 3)
    camera.file = None
    assert next(picture for _, picture in frames if picture).size == (96, 64)


@needs_mediamtx
def test_rtsp_is_counted_over_a_drop_and_a_return(base_model, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(live, "RETRY_SECONDS", (0.1, 0.2))
    monkeypatch.setattr(Model, "__call__", lambda model, frame, **_: detect(frame, model.classes))
    periods, stop = [], Event()

    def counted():
        return sum(periods[-1]["totals"].values()) if periods else 0

    with closing(RtspCamera(tmp_path)) as camera, ThreadPoolExecutor(1) as pool:
        job = pool.submit(
            vision.count, base_model, camera.url, every=0.5, report=periods.append, stop=stop
        )
        try:
            until(lambda: job.done() or counted() > 1)
            camera.close()
            until(lambda: job.done() or sum(one["counts"] is None for one in periods) > 2)
            before = counted()
            camera.start()
            until(lambda: job.done() or counted() > before + 1)
        finally:
            stop.set()
        job.result()
    assert abs(periods[0]["start"] - time.time()) < 200
    assert all(a["end"] == b["start"] for a, b in pairwise(periods))


def test_predict_prints_a_line_for_each_detection(run, camera, base_model, scenes):
    camera.picture = Image.open(scenes / "test" / "scene0.png").convert("RGB")
    url = camera.url.replace("//", "//admin:secret@") + "?key=secret"
    status, out, _ = run("predict", base_model, url, "--limit", 3, "--json")
    found = [json.loads(line) for line in out.splitlines()]
    assert (status, {one["frame"] for one in found}) == (0, {0, 1, 2})
    assert {one["image"] for one in found} == {camera.url}
    with pytest.raises(InputError, match="has no end"):
        vision.predict(base_model, camera.url)


def test_stopping_keeps_the_recording(camera, base_model, scenes, tmp_path):
    camera.picture = Image.open(scenes / "test" / "scene0.png").convert("RGB")
    command = [sys.executable, "-m", "orthokeep", "predict", base_model, camera.url]
    with subprocess.Popen([*command, "--out", tmp_path], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"frame 0  ")
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == 0
    assert len([*video.frames_in(tmp_path / "live-1.mp4")]) >= 1


def test_a_video_file_on_a_server_ends_and_loses_no_frame(camera, tmp_path):
    with video.writing(tmp_path / "a.mp4") as write:
        for index in range(20):
            write(index / 10, Image.new("RGB", (96, 64), (10 * index,) * 3))
    with av.open(tmp_path / "a.mp4") as source, av.open(tmp_path / "a.mkv", "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in (one for one in source.demux() if one.dts is not None):
            packet.stream = stream
            copy.mux(packet)
    camera.file = (tmp_path / "a.mkv").read_bytes()
    assert len([*islice(vision.frames(camera.url), 99)]) == 20


def test_a_cameras_number_opens_its_device(monkeypatch):
    opened, real = [], av.open

    def with_a_test_card(name, format, **options):
        opened.append((name, format))
        return real("testsrc=size=64x48:rate=50,realtime", format="lavfi")

    monkeypatch.setattr(av, "open", with_a_test_card)
    monkeypatch.setattr(sys, "platform", "linux")
    assert next(vision.frames(2)).size == (64, 48)
    assert opened == [("/dev/video2", "v4l2")]


def test_a_macs_camera_is_given_a_rate_and_is_waited_for(monkeypatch):
    """Its driver says EAGAIN between any two frames."""
    asked, real = [], av.open

    class Driver:
        def __init__(self, name, format, container_options, **_):
            asked.append((name, format, container_options))
            self.own = real("testsrc=size=64x48:rate=50,realtime", format="lavfi")

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.own.close()

        def __getattr__(self, name):
            return getattr(self.own, name)

        def demux(self, stream):
            yield next(self.own.demux(stream))
            raise av.BlockingIOError(35, "Resource temporarily unavailable")

    monkeypatch.setattr(av, "open", Driver)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert len([*islice(vision.frames(0), 5)]) == 5
    assert asked == [("0:none", "avfoundation", {"framerate": "30"})]


def test_a_folder_with_a_number_for_a_name_is_no_camera(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2026").mkdir()
    assert (is_live("2026"), is_live("2027")) == (False, True)


def test_a_source_that_cannot_be_opened_is_one_line_with_no_password(run, base_model):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{unused.getsockname()[1]}/a"
        for source, message in {
            f"rtsp://admin:secret@{place}": f"rtsp://{place}: cannot be read: Connection refused",
            "file://notes.txt": "a stream's URL starts with http",
            "987": "camera 987: cannot be read",
        }.items():
            status, _, err = run("predict", base_model, source)
            assert (status, len(err.splitlines())) == (2, 1)
            assert message in err
            assert "secret" not in err

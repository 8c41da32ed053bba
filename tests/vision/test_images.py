"""Images and videos as a viewer shows them."""

import re
import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from orthokeep import InputError, vision
from orthokeep.vision.data import video
from orthokeep.vision.data.images import as_image, image_size, open_image


def marked(size=(64, 48)):
    """White in its top left corner."""
    image = Image.new("RGB", size)
    image.paste("white", (0, 0, 16, 16))
    return image


def white_corner(image):
    grey = np.asarray(image.convert("L"))
    corners = {
        "top left": (2, 2),
        "top right": (2, -3),
        "bottom left": (-3, 2),
        "bottom right": (-3, -3),
    }
    (name,) = (name for name, at in corners.items() if grey[at] > 128)
    return name


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png", "webp", "avif", "heic"])
def test_a_turned_image_is_turned_once(tmp_path, suffix):
    marked().save(path := tmp_path / f"a.{suffix}", exif=exif(6).tobytes())
    image = open_image(path)
    assert image_size(path) == image.size == as_image(image).size == (48, 64)
    assert white_corner(image) == "top right"


def test_a_png_may_have_its_orientation_behind_its_pixels(tmp_path):
    marked().save(path := tmp_path / "a.png")
    body, content = b"eXIf" + exif(6).tobytes()[6:], path.read_bytes()
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    path.write_bytes(content[:-12] + chunk + content[-12:])
    assert image_size(path) == open_image(path).size == (48, 64)


@pytest.mark.parametrize(("tag", "kind"), [(0x011A, 2), (0x0131, 3), (0x0128, 4), (0x0213, 7)])
def test_a_tag_of_the_wrong_type_leaves_the_image_upright(tmp_path, tag, kind):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", tag, kind, 1, b"72\0\1")
    marked().save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4))
    assert white_corner(open_image(tmp_path / "a.jpg")) == "top right"


@pytest.mark.parametrize("dtype", [np.int32, np.uint16])
def test_8_bits_in_a_wider_file_keep_their_grey(tmp_path, dtype):
    Image.fromarray(np.full((4, 4), 200, dtype)).save(tmp_path / "a.tif")
    assert open_image(tmp_path / "a.tif").getpixel((0, 0)) == (200, 200, 200)


def test_a_thermal_image_or_video_shows_its_narrow_band_despite_a_dead_pixel(tmp_path):
    heat = np.full((48, 64), 7700, np.uint16)
    heat[10:30, 10:30], heat[0, 0] = 7900, 65535
    Image.fromarray(heat).save(tmp_path / "a.png")
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=64, height=48, pix_fmt="gray16le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(heat, "gray16le")))
        container.mux(stream.encode())
    for image in open_image(tmp_path / "a.png"), next(video.frames_in(tmp_path / "a.mkv"))[1].image:
        assert image.getpixel((20, 20))[0] - image.getpixel((50, 40))[0] == pytest.approx(
            200, abs=2
        )


def test_an_image_that_was_widened_to_16_bits_keeps_its_greys(tmp_path):
    grey = np.arange(100, 116, dtype=np.uint16).reshape(4, 4)
    Image.fromarray(grey * 257).save(tmp_path / "a.png")
    assert (np.asarray(open_image(tmp_path / "a.png"))[..., 0] == grey).all()


def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "a.jpg")
    whole, content = open_image(path).tobytes(), path.read_bytes()
    path.write_bytes(content[:-2])
    assert open_image(path).tobytes() == whole
    for lost in (20, 500):
        path.write_bytes(content[:-lost])
        with pytest.raises(InputError, match=r"a\.jpg: cannot read the image"):
            open_image(path)


def test_a_damaged_frame_is_skipped_and_a_raw_stream_is_a_video(tmp_path):
    content = bytearray((path := filmed(tmp_path / "a.avi", "png")).read_bytes())
    start = [found.start() for found in re.finditer(b"\x89PNG", content)][7]
    content[start + 16 : start + 24] = bytes(8)  # its size
    path.write_bytes(content)
    with pytest.warns(UserWarning, match=r"a\.avi: has damaged frames") as said:
        assert (len([*video.frames_in(path)]), len(said)) == (19, 1)
    for name, codec in ("a.264", "h264"), ("a.hevc", "hevc"):
        assert len([*vision.frames(filmed(tmp_path / name, codec))]) == 20


def test_pixels_beyond_16_bits_are_refused(tmp_path):
    Image.fromarray(np.full((4, 4), 10**6, np.int32)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif: .*no known range"):
        open_image(tmp_path / "a.tif")


def filmed(path, codec="h264", start=0, hold=0, sound=0, aspect=None):
    """Twenty frames in two seconds, of which the last stays for `hold` more."""
    with av.open(path, "w") as container:
        container.metadata["title"] = "cafe"
        stream = container.add_stream(codec, 10, width=64, height=48)
        if codec == "png":
            stream.pix_fmt = "rgb24"
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        audio = (
            container.add_stream(
                "wmav2" if path.suffix == ".wmv" else "aac", 8000, layout="mono", bit_rate=32000
            )
            if sound
            else None
        )
        packets = []
        for index in range(20):
            frame = av.VideoFrame.from_image(marked())
            frame.pts, frame.time_base = 10 * start + index, Fraction(1, 10)
            packets += stream.encode(frame)
        packets += stream.encode()
        for packet in packets:
            packet.duration = 1 + 10 * hold * (packet.pts == 10 * start + 19)
        container.mux(packets)
        if audio:
            disable_output = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * sound), "f4"), "fltp", "mono"
            )
            disable_output.rate, disable_output.pts = 8000, 0
            container.mux([*audio.encode(disable_output), *audio.encode()])
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("late.mkv", {"start": 60}),
        ("late.webm", {"start": 1, "codec": "libvpx"}),
        ("late.ts", {"start": 60}),
        ("late.mp4", {"start": 60}),
        ("held.mp4", {"hold": 1, "codec": "mpeg4"}),
        ("sound.wmv", {"sound": 3, "codec": "wmv2"}),
        ("sound.mkv", {"sound": 3}),
        ("latin1.avi", {"codec": "mpeg4"}),
    ],
)
def test_a_whole_video_is_read_whole(tmp_path, name, options):
    path = filmed(tmp_path / name, **options)
    if "latin1" in name:
        path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert [time for time, _ in video.frames_in(path)] == pytest.approx(np.arange(20) / 10)


@pytest.mark.parametrize(
    ("matrix", "size", "corner"),
    [
        ((-1, 0, 0, 1), (64, 48), "top right"),
        ((1, 0, 0, -1), (64, 48), "bottom left"),
        ((-1, 0, 0, -1), (64, 48), "bottom right"),
        ((0, 1, -1, 0), (48, 64), "top right"),
        ((0, 1, 1, 0), (48, 64), "top left"),
    ],
)
def test_a_video_is_turned_and_mirrored_as_its_matrix_says(tmp_path, matrix, size, corner):
    def packed(a, b, c, d):
        return struct.pack(">9i", *(one << 16 for one in (a, b, 0, c, d, 0, 0, 0, 1 << 14)))

    head, mark, track = (path := filmed(tmp_path / "a.mp4")).read_bytes().partition(b"tkhd")
    path.write_bytes(head + mark + track.replace(packed(1, 0, 0, 1), packed(*matrix), 1))
    frame = next(video.frames_in(path))[1].image
    assert (frame.size, white_corner(frame)) == (size, corner)


def test_wide_pixels_become_square_ones(tmp_path):
    assert next(video.frames_in(filmed(tmp_path / "a.mp4", aspect=Fraction(2))))[1].size == (
        128,
        48,
    )


def test_a_video_is_written_into_a_folder_with_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with video.writing(path := type(tmp_path)("run:1/a.mp4")) as write:
        write(0, marked())
    assert len([*video.frames_in(path)]) == 1

"""ONNX and video."""

import json

import av
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scenes import write_class_folders

from orthokeep import InputError, vision
from orthokeep.vision import load_model
from orthokeep.vision.data import video


@pytest.mark.parametrize("name", ["first_release", "edited"])
def test_onnx_gives_what_predict_gives_at_any_size(request, name, scenes, export_of, tmp_path):
    graph = export_of(model := request.getfixturevalue(name))
    session = onnxruntime.InferenceSession(str(graph))
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == vision.load_model(model).classes
    images = [Image.open(scenes / "test" / f"scene{index}.png") for index in (0, 1, 4)]
    images = [images[0], images[1].resize((333, 201)), images[2].rotate(90, expand=True)]
    count = 0
    for image in [*images, Image.new("RGB", (96, 64), (40, 40, 40))]:
        image.save(tmp_path / "image.png")
        expected = vision.predict(model, tmp_path / "image.png")
        boxes, scores, _, names = session.run(None, {"image": np.asarray(image)})
        np.testing.assert_allclose(scores, [one["score"] for one in expected], atol=2e-3)
        # Equal scores may come in either order.
        paired = [min(expected, key=lambda one: abs(one["box"] - box).max()) for box in boxes]
        assert list(names) == [one["class"] for one in paired]
        np.testing.assert_allclose(scores, [one["score"] for one in paired], atol=2e-3)
        wanted = np.reshape([one["box"] for one in paired], (-1, 4))
        np.testing.assert_allclose(boxes, wanted, atol=0.2)
        count += len(names)
    assert count >= 2
    scores = [vision.evaluate(one, scenes)["map50"] for one in (model, graph)]
    assert scores[1] == pytest.approx(scores[0], abs=0.01)
    with pytest.raises(InputError, match="exported without --learnable"):
        vision.learn(graph, scenes, tmp_path / "new.onnx")


def test_a_classifier_exports(offline, tmp_path):
    data = write_class_folders(tmp_path / "data", ["bar", "crème"], 12, 0)
    vision.train(data, model := tmp_path / "m.safetensors", backbone="test_resnet", image_size=32)
    vision.export(model, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(str(tmp_path / "m.onnx"))
    for path in data.glob("*/[01].png"):
        (expected,) = vision.predict(model, path)
        scores, _, names = session.run(None, {"image": np.asarray(Image.open(path))})
        assert (names[0], scores[0]) == (
            expected["class"],
            pytest.approx(expected["score"], abs=0.01),
        )


def filmed(scenes, path, **options):
    """Two seconds at ten frames a second, with a new scene every second."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("mpeg4", 10, width=96, height=64, bit_rate=10**6)
        for index in range(20):
            image = Image.open(scenes / "test" / f"scene{index // 10 * 2}.png")
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def test_a_video_is_annotated_and_weighed(run, base_model, scenes, tmp_path):
    path = filmed(scenes, tmp_path / "Belt.MOV")
    found = vision.predict(base_model, path, out=tmp_path / "out")
    assert [one["frame"] for one in found] == sorted([*range(20)] * 2)
    times, frames = zip(*video.frames_in(tmp_path / "out" / "Belt.mp4"), strict=True)
    assert times == pytest.approx([index / 10 for index in range(20)])
    assert np.abs(frames[0].rgb.astype(int) - next(video.frames_in(path))[1].rgb).max() > 99
    with pytest.warns(UserWarning, match="nothing has passed"):
        still = vision.weigh(base_model, path, {"bar": 1, "disc": 1}, limit=10)
    assert still == {"bar": 0, "disc": 0}
    assert "no class 'Bar'" in run("predict", base_model, path, "--mass", "Bar=1")[2]


@pytest.mark.parametrize("name", ["a.mp4", "b.mp4", "a.avi", "a.mkv"])
def test_a_cut_off_video_is_not_taken_for_a_short_one(name, scenes, tmp_path):
    path = filmed(scenes, tmp_path / name, **({"movflags": "faststart"} if "b" in name else {}))
    assert len([*video.frames_in(path)]) == 20
    path.write_bytes(path.read_bytes()[: -path.stat().st_size // 4])
    with pytest.raises(InputError, match=f"{name}: cut off"):
        list(video.frames_in(path))


def test_fixed_shapes_give_the_networks_own_outputs(run, basic, tmp_path):
    status, printed, _ = run("export", basic, "--out", tmp_path / "m.onnx", "--fixed", "96x64")
    assert status == 0
    assert "pixels [1, 3, 64, 96]" in printed
    assert "probabilities [1, 1000, 2]" in printed
    pixels, detector = torch.rand(1, 3, 64, 96), load_model(basic, device="cpu").adapter
    session = onnxruntime.InferenceSession(str(tmp_path / "m.onnx"))
    corners, objectness, _ = session.run(None, {"pixels": pixels.numpy()})
    with torch.no_grad():
        cells = detector.locator(detector.prepare(pixels))
    np.testing.assert_allclose(objectness[0, 0], cells.objectness.max().sigmoid(), rtol=1e-3)
    np.testing.assert_allclose(
        corners[0, 0], cells.boxes()[0, cells.objectness.argmax()], atol=0.01
    )

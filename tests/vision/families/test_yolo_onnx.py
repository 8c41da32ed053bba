"""A YOLO in ONNX Runtime: Ultralytics' own exports, and ours that learn."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import tiny_yolo
from PIL import Image
from scenes import write_scenes
from stored_files import contents

from orthokeep import InputError, page, vision
from orthokeep.page.station import Station
from orthokeep.vision.data import DataSet
from orthokeep.vision.models.saving.side_file import path_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(had no memory|finds no|in 8 bits|crowd)")
STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture(scope="module")
def trained(scenes, once):
    return once("yolo.pt", lambda path: tiny_yolo.write_trained(path, scenes))


@pytest.fixture(scope="module")
def exported(trained, once):
    """It has the stem of its `.pt`, as users will name it."""
    return once("yolo.onnx", partial(vision.export, trained, learnable=True))


@pytest.fixture(scope="module")
def taught(exported, beside_a_cross, once):
    return once("yolo-crosses.onnx", partial(vision.learn, exported, beside_a_cross, limit=20))


@pytest.fixture(scope="module")
def pictures(scenes):
    images = [Image.open(scenes / "test" / f"scene{index}.png") for index in range(4)]
    return [*images, images[0].resize((333, 201)), images[2].rotate(90, expand=True)]


def assert_as_in_ultralytics(path, pictures, **options):
    ours, theirs = vision.load_model(path), tiny_yolo.held(path)
    assert sum(map(len, ours(pictures))) >= 2
    for image in pictures:
        found, (result,) = ours(image), theirs.predict(image, verbose=False, **options)
        result = result[result.boxes.xywh[:, 2:].prod(1) > 0]  # We drop boxes in the padding.
        assert found.names == [result.names[int(one)] for one in result.boxes.cls]
        np.testing.assert_allclose(found.boxes, result.boxes.xyxy, atol=0.02)
        np.testing.assert_allclose(found.scores, result.boxes.conf, atol=1e-4)


def by_ultralytics(trained, folder, **options):
    model = tiny_yolo.held(shutil.copy(trained, folder))
    return Path(model.export(format="onnx", simplify=False, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imgsz": (64, 128)},
        {"dynamic": True},
        {"nms": True},
        {"nms": True, "dynamic": True},
        {"nms": False},  # the end-to-end head
        {"nms": False, "dynamic": True, "imgsz": 192},
    ],
    ids=str,
)
def test_ultralytics_exports_detect_as_they_do_there(trained, pictures, tmp_path, options):
    path = by_ultralytics(trained, tmp_path, **options)
    assert_as_in_ultralytics(path, pictures, imgsz=options.get("imgsz", 96))


def test_such_an_export_is_scored_but_cannot_learn(trained, scenes, beside_a_cross, tmp_path):
    path = by_ultralytics(trained, tmp_path, batch=2)
    assert vision.evaluate(path, scenes)["classes"]["disc"]["f1"] > 0.5
    with pytest.raises(InputError, match="exported without --learnable"):
        vision.learn(path, beside_a_cross, tmp_path / "new.onnx")
    for key, value, cause in [
        ("task", "segment", "task 'segment'"),
        ("head", "RTDETRDecoder", "RT-DETR"),
        ("names", "__import__('os')", "names: malformed"),
        ("names", "{0: 'a', 2: 'b'}", "names of some classes"),
    ]:
        model = onnx.load(path)
        next(one for one in model.metadata_props if one.key == key).value = value
        onnx.save(model, other := tmp_path / "other.onnx")
        with pytest.raises(InputError, match=f"other.onnx: .*{cause}"):
            vision.load_model(other)


def assert_same_detections(first, second, pictures):
    found, wanted = (vision.load_model(one)(pictures, threshold=0.01) for one in (first, second))
    assert sum(map(len, wanted)) >= 4
    for own, other in zip(found, wanted, strict=True):
        assert sorted(own.names) == sorted(other.names)
        np.testing.assert_allclose(own.scores, other.scores, atol=1e-3)
        np.testing.assert_allclose(np.sort(own.boxes, 0), np.sort(other.boxes, 0), atol=0.1)


def test_the_learnable_export_detects_as_its_yolo(trained, exported, pictures):
    assert_same_detections(exported, trained, pictures)
    assert vision.inspect(exported)["classes"] == vision.inspect(trained)["classes"]
    assert not path_of(trained).exists()


def test_a_yolo_with_a_student_and_vetoes_exports_too(trained, beside_a_cross, pictures, tmp_path):
    options = {"absent": ["bar"], "force": True}
    vision.learn(trained, beside_a_cross, home := tmp_path / "best.pt", limit=3, **options)
    vision.export(home, device := tmp_path / "best.onnx", learnable=True)
    assert_same_detections(device, home, pictures)
    vision.learn(device, beside_a_cross, device, limit=3, force=True)
    assert [len(vision.history(one)) for one in (home, device)] == [1, 2]


@pytest.mark.parametrize("name", ["yolov8n-p6", "yolov8n-p2", "yolo11n"])
def test_other_pyramids_export_and_learn(name, beside_a_cross, tmp_path):
    tiny_yolo.save(tiny_yolo.untrained(name, 2), path := tmp_path / "a.pt", side=128)
    vision.export(path, path := tmp_path / "a.onnx", learnable=True)
    vision.learn(path, beside_a_cross, path, limit=3, force=True)
    assert "cross" in vision.load_model(path)(beside_a_cross / "0.png", threshold=0.01).names


def test_it_learns_a_class_and_keeps_the_others(exported, taught, scenes):
    before, after = (vision.evaluate(one, scenes)["classes"] for one in (exported, taught))
    assert after["cross"]["f1"] > 0.6
    assert all(after[name]["f1"] > before[name]["f1"] - 0.05 for name in tiny_yolo.OLD)


def test_the_taught_graph_opens_in_ultralytics(taught, pictures, tmp_path):
    onnx.checker.check_model(taught, full_check=True)
    squares = [one.crop((0, 0, 96, 96)) for one in pictures[:4]]  # It pads any other to one.
    vision.classes(taught, path := tmp_path / "a.onnx", threshold={"cross": 0.25})
    assert_as_in_ultralytics(path, squares)
    assert [*tiny_yolo.held(path).names.values()] == ["bar", "disc", "cross"]

    changes = {"rename": {"cross": 'a "b"'}, "remove": ["bar"], "threshold": {"disc": 0.002}}
    vision.classes(taught, path, **changes)
    ours, theirs = vision.load_model(path), tiny_yolo.held(path)
    for image in squares:
        (result,) = theirs.predict(image, verbose=False)
        assert sorted(ours(image).names) == sorted(result.names[int(n)] for n in result.boxes.cls)


def test_an_absent_class_goes_and_undo_is_exact(taught, scenes, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for index in range(0, 24, 2):
        shutil.copy(scenes / "train" / f"scene{index}.png", photos)
    vision.learn(taught, photos, path := tmp_path / "m.onnx", absent=["bar"])
    before, after = (vision.evaluate(one, scenes)["classes"] for one in (taught, path))
    assert after["bar"]["recall"] < 0.3 * before["bar"]["recall"]
    assert after["disc"] == before["disc"]
    vision.undo(path, path)
    assert path.read_bytes() == taught.read_bytes()
    assert contents(path_of(path)) == contents(path_of(taught))


def test_two_devices_merge(exported, taught, scenes, tmp_path):
    write_scenes(bars := tmp_path / "bars", 16, 0, new=None)
    for label in bars.glob("*.xml"):
        label.unlink()
    vision.learn(exported, bars, other := tmp_path / "other.onnx", absent=["bar"])
    vision.merge(exported, [taught, other], merged := tmp_path / "merged.onnx", force=True)
    scores = vision.evaluate(merged, scenes)["classes"]
    assert scores["cross"]["f1"] > 0.5
    assert scores["bar"]["recall"] < 0.4 < scores["disc"]["recall"]


def test_watching_and_discovering(exported, beside_a_cross, belt_frames, tmp_path, monkeypatch):
    monkeypatch.setattr("orthokeep.vision.data.arrivals.SETTLING_SECONDS", 0)
    vision.watch(exported, beside_a_cross, live := tmp_path / "live.onnx", limit=4, on_review=len)
    assert vision.inspect(live)["classes"] == ["bar", "disc", "cross"]
    found = vision.discover(live, belt_frames, tmp_path / "found", like="0.png:10,10,40,40")
    assert found["groups"][0]["objects"]


def test_in_8_bits_it_still_learns(trained, scenes, beside_a_cross, tmp_path):
    vision.export(trained, path := tmp_path / "m.onnx", learnable=True, int8=scenes / "train")
    assert "QuantizeLinear" in {one.op_type for one in onnx.load(path).graph.node}
    assert vision.evaluate(path, scenes)["f1"] > vision.evaluate(trained, scenes)["f1"] - 0.1
    vision.learn(path, beside_a_cross, path, limit=20)
    assert vision.evaluate(path, scenes)["classes"]["cross"]["f1"] > 0.5


def test_remember_adds_to_its_memory_and_makes_no_new_one(taught, scenes, tmp_path):
    write_scenes(old := tmp_path / "old", 6, 0, new=None)
    vision.remember(taught, old, path := tmp_path / "m.onnx")
    vision.learn(path, old, path, force=True)
    assert vision.evaluate(path, scenes)["classes"]["cross"]["f1"] > 0.5
    path_of(path).unlink()
    with pytest.raises(InputError, match="cannot be made again"), pytest.warns(match="no history"):
        vision.remember(path, old, path)


def test_a_merged_class_is_corrected_as_a_whole(exported, scenes, tmp_path):
    write_scenes(photos := tmp_path / "photos", 16, 0, new=None)
    for label in photos.glob("*.xml"):
        label.unlink()
    vision.classes(exported, path := tmp_path / "m.onnx", rename={"disc": "bar"})
    before = sum(one["score"] for one in vision.predict(path, photos))
    vision.learn(path, photos, path, absent=["bar"])
    after = sum(one["score"] for one in vision.predict(path, photos))
    assert after < 0.45 * before  # Either of its two outputs alone has half.


def test_a_devices_answers_come_home(run, trained, exported, beside_a_cross, scenes, tmp_path):
    for path in (exported, path_of(exported)):
        shutil.copy(path, tmp_path)
    device = tmp_path / exported.name
    assert "has no answers" in run("answers", device, "--out", tmp_path / "answers.zip")[2]
    station = Station(device, tmp_path / f"{device.name}.page", 10**8, None)
    for sample in DataSet(beside_a_cross).training()[:12]:
        frame = station.see(sample.image.name, Image.open(sample.image))
        station.answer(frame.id, sample.boxes[0], "cross", True, None)
    frame = station.see("false.png", Image.open(scenes / "test" / "scene0.png"))
    false = station.index.in_frame(frame).found.boxes[0].tolist()
    station.answer(frame.id, false, "", True, None)
    answers = tmp_path / "answers.zip"
    assert page.export_answers(device, answers) == {"cross": 12}
    station.close()

    samples = {one.image.name: one for one in DataSet(answers).training()}
    assert "0.jpg" in samples
    np.testing.assert_allclose(samples["false.jpg"].refuted, [false], atol=1e-3)
    vision.learn(trained, answers, home := tmp_path / "home.pt", force=True)
    assert vision.evaluate(home, scenes)["classes"]["cross"]["f1"] > 0.4


def test_version_2_opens_and_learns(beside_a_cross, tmp_path):
    for path in STORED.glob("learnable-yolo-v2.*"):
        shutil.copy(path, tmp_path)
    found = vision.load_model(path := tmp_path / "learnable-yolo-v2.onnx")(beside_a_cross / "0.png")
    wanted = json.loads((STORED / "learnable-yolo-v2-predictions.json").read_text())
    assert found.names == wanted["names"]
    np.testing.assert_allclose(found.boxes, wanted["boxes"], atol=0.1)
    assert vision.learn(path, beside_a_cross, path, limit=2, force=True)["objects"] == {"cross": 2}

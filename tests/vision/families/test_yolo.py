"""What is particular to a YOLO's lessons. `test_contract.py` has what all families must do."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import tiny_yolo
import torch
from PIL import Image
from scenes import voc_xml, write_buttons, write_scenes
from tiny_yolo import assert_built_by_its_yaml

from orthokeep import vision
from orthokeep.vision.data import DataSet
from orthokeep.vision.models.pytorch.tensors import Targets
from orthokeep.vision.models.yolo.adapter import Yolo
from orthokeep.vision.models.yolo.cells import Cells
from orthokeep.vision.models.yolo.losses import head_loss

pytestmark = pytest.mark.filterwarnings("ignore:.*(had no memory|finds no)")


@pytest.fixture(scope="module")
def trained(scenes, once):
    return once("yolo.pt", lambda path: tiny_yolo.write_trained(path, scenes))


@pytest.fixture(scope="module")
def taught(trained, beside_a_cross, once):
    return once("yolo-crosses.pt", lambda path: vision.learn(trained, beside_a_cross, path))


@pytest.mark.parametrize("size", [(96, 64), (201, 77), (50, 90), (2400, 1600)])
def test_it_detects_what_ultralytics_predicts(taught, scenes, size):
    ours, theirs = vision.load_model(taught), tiny_yolo.held(taught)
    names = set()
    for index in range(6):
        image = Image.open(scenes / "test" / f"scene{index}.png").resize(size)
        found, (result,) = ours(image), theirs.predict(image, verbose=False)
        result = result[result.boxes.xywh[:, 2:].prod(1) > 0]  # We drop boxes outside the image.
        assert found.names == [result.names[int(one)] for one in result.boxes.cls]
        np.testing.assert_allclose(found.boxes, result.boxes.xyxy, atol=1e-4 * max(size))
        np.testing.assert_allclose(found.scores, result.boxes.conf, atol=1e-3)
        names |= set(found.names)
    assert "cross" in names or size != (96, 64)


def test_the_head_without_nms_learns_to_give_one_box(taught, scenes):
    crosses = [scenes / "test" / f"scene{index}.png" for index in range(1, 40, 2)]
    results = tiny_yolo.held(taught).predict(crosses, nms=False, classes=[2], verbose=False)
    assert 1 < np.mean([len(result) for result in results]) < 3  # Each image has two.


def test_a_yolov8_learns_too(scenes, beside_a_cross, tmp_path):
    """Its class branch is dense, and its boxes are distributions."""
    tiny_yolo.write_trained(tmp_path / "old.pt", scenes, tiny_yolo.YOLOV8, steps=100)
    vision.learn(tmp_path / "old.pt", beside_a_cross, tmp_path / "new.pt", limit=16)
    assert vision.evaluate(tmp_path / "new.pt", beside_a_cross)["classes"]["cross"]["f1"] > 0.5


WITHOUT_ORTHOKEEP = """
import json, sys
sys.modules["orthokeep"] = None
import onnxruntime
from ultralytics import YOLO
from ultralytics.data import utils
utils.check_font = lambda name: None

model, report = YOLO("model.pt"), {}
report["names"], report["imgsz"] = [*model.names.values()], model.overrides["imgsz"]
report["lr0"] = model.ckpt["train_args"]["lr0"]
where = {"data": "data.yaml", "plots": False, "workers": 0, "project": sys.argv[1]}
report["ap50"] = YOLO("model.pt").val(**where).box.ap50.tolist()
exported = YOLO("model.pt").export(format="onnx", simplify=False)
for key, path in ("pt", "model.pt"), ("onnx", exported):
    (result,) = YOLO(path, task="detect").predict("images/scene1.png", rect=False)
    report[key] = result.boxes.data.tolist()

def compare(trainer):
    given, taken = YOLO("model.pt").model.state_dict(), trainer.model.state_dict()
    report["lost"] = [name for name in given | taken if not given[name].equal(taken[name].cpu())]

model.add_callback("on_train_start", compare)
model.train(epochs=1, batch=8, device="cpu", **where)
json.dump(report, open("report.json", "w"))
"""


def test_ultralytics_alone_predicts_validates_exports_and_trains(taught, scenes, tmp_path):
    names = [*tiny_yolo.OLD, "cross"]
    for folder in ("images", "labels", "settings"):
        (tmp_path / folder).mkdir()
    for sample in DataSet(scenes).testing():
        shutil.copy(sample.image, tmp_path / "images")
        rows = [
            f"{names.index(name)} {(a + c) / 192} {(b + d) / 128} {(c - a) / 96} {(d - b) / 64}\n"
            for name, (a, b, c, d) in zip(sample.names, sample.boxes, strict=True)
        ]
        (tmp_path / "labels" / f"{sample.image.stem}.txt").write_text("".join(rows))
    (tmp_path / "data.yaml").write_text(f"train: images\nval: images\nnames: {names}\n")
    shutil.copy(taught, tmp_path / "model.pt")
    quiet = {
        "YOLO_OFFLINE": "1",
        "YOLO_AUTOINSTALL": "0",
        "YOLO_CONFIG_DIR": f"{tmp_path}/settings",
    }
    command = [sys.executable, "-c", WITHOUT_ORTHOKEEP, tmp_path / "runs"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | quiet, check=True)

    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["names"], report["imgsz"], report["lr0"]) == (names, 96, 0.02)
    assert min(report["ap50"]) > 0.6
    assert report["pt"] != []
    np.testing.assert_allclose(report["onnx"], report["pt"], atol=0.01)
    assert report["lost"] == []

    further = Yolo.read_file(next(tmp_path.glob("runs/*/weights/last.pt")))
    assert (further.classes, further.model.original.nc) == (names, 3)


def test_the_saved_statistics_suit_further_training(taught, beside_a_cross):
    """In training mode, BatchNorm takes the batch's statistics in place of the saved ones."""
    arrays = [np.array(Image.open(path)) for path in beside_a_cross.glob("*.png")]
    pixels = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2) / 255
    network = tiny_yolo.held(taught).model
    network.model[7:].train()
    best = network(pixels)["one2many"]["scores"][:, -1].sigmoid()
    assert best.amax(1).median() > 0.25
    assert best.median() < 0.01


def test_a_second_lesson_keeps_the_first_and_adds_no_layers(taught, scenes, tmp_path):
    write_scenes(tmp_path / "peas", 40, seed=2, new="pea")
    # A pea is a green disc, so the guard rightly fears for the discs.
    vision.learn(taught, tmp_path / "peas", tmp_path / "two.pt", containing="pea", force=True)
    before, after = (tiny_yolo.held(path).model for path in (taught, tmp_path / "two.pt"))
    assert len(after.model) == len(before.model)
    assert_built_by_its_yaml(tmp_path / "two.pt")
    assert vision.evaluate(tmp_path / "two.pt", scenes / "test")["classes"]["cross"]["recall"] > 0.6
    assert vision.evaluate(tmp_path / "two.pt", tmp_path / "peas")["classes"]["pea"]["recall"] > 0.5


def test_a_box_with_no_area_has_a_finite_loss_and_gradient():
    sides = torch.zeros(1, 1, 4, 1, requires_grad=True)
    cells = Cells(sides, torch.zeros(1, 1, 1), torch.full((1, 2), 4.0), torch.full((1, 1), 8.0))
    loss = head_loss(cells, 0, [Targets(torch.tensor([[0.0, 0, 8, 8]]), torch.tensor([0]))], None)
    assert torch.autograd.grad(loss, sides)[0].max() < 0 < loss


def stock_names(path, images, **options):
    results = tiny_yolo.held(path).predict(sorted(images), verbose=False, **options)
    return Counter(one.names[int(index)] for one in results for index in one.boxes.cls)


@pytest.mark.parametrize("nms", [True, False])
def test_an_absent_class_stops_in_ultralytics_and_no_other_score_moves(
    nms, trained, once, tmp_path
):
    photos = write_buttons(tmp_path / "photos", 24, seed=0)
    fresh = [*write_buttons(tmp_path / "fresh", 20, seed=1).glob("*.png")]
    path = once("yolo-buttons.pt", lambda out: vision.learn(trained, photos, out, absent=["disc"]))
    before, after = (stock_names(one, fresh, nms=nms) for one in (trained, path))
    assert after["disc"] < 0.4 * before["disc"]
    pixels = torch.from_numpy(np.array(Image.open(fresh[0]))).permute(2, 0, 1)[None] / 255
    bars = (tiny_yolo.held(one).model(pixels)[0][:, 4] for one in (trained, path))
    torch.testing.assert_close(*bars, atol=1e-4, rtol=0)


def test_an_old_class_stops_on_objects_that_have_a_new_name(trained, scenes, tmp_path):
    data = write_buttons(tmp_path / "data", 24, seed=0, name="button")
    fresh = [*write_buttons(tmp_path / "fresh", 20, seed=1).glob("*.png")]
    # No frame shows a real disc, so the guard cannot know that those are safe.
    vision.learn(trained, data, path := tmp_path / "new.pt", force=True)
    before, after = (stock_names(one, fresh) for one in (trained, path))
    assert after["disc"] < 0.4 * before["disc"]
    assert after["button"] >= 16
    assert vision.evaluate(path, scenes)["classes"]["disc"]["recall"] > 0.6


def test_a_part_of_an_object_leaves_the_whole_its_name(trained, tmp_path):
    """As a vest on a person: the label is on the middle of each button."""
    data = write_buttons(tmp_path / "data", 8, seed=0, name="hole")
    for one in DataSet(data).training():
        (box,) = np.array(one.boxes)
        middle = (0.7 * box + 0.3 * box[[2, 3, 0, 1]]).astype(int)
        one.label.write_text(voc_xml([("hole", middle)], one.size))
    vision.learn(trained, data, path := tmp_path / "new.pt")
    before, after = (stock_names(one, data.glob("*.png")) for one in (trained, path))
    assert after["disc"] == before["disc"] > 0
    assert after["hole"] >= 6


def test_a_threshold_is_in_the_weights(taught, scenes, tmp_path):
    frames = [scenes / "test" / f"scene{index}.png" for index in range(20)]
    found = vision.load_model(taught)(frames)
    names = np.concatenate([one.names for one in found])
    scores = np.concatenate([one.scores for one in found])
    middles = {
        name: float(np.sort(scores[names == name])[3:5].mean()) for name in ("disc", "cross")
    }
    vision.classes(taught, tmp_path / "new.pt", threshold=middles)
    before, after = (stock_names(one, frames) for one in (taught, tmp_path / "new.pt"))
    assert after == before - Counter(disc=4, cross=4)


def test_the_image_size_is_saved_and_undone(trained, beside_a_cross, run, tmp_path):
    path = tmp_path / "new.pt"
    assert (
        run("learn", trained, beside_a_cross, "--limit", 1, "--image-size", 120, "--out", path)[0]
        == 0
    )
    assert tiny_yolo.held(path).overrides["imgsz"] == vision.inspect(path)["image_size"] == 128
    vision.undo(path, path)
    assert tiny_yolo.held(path).overrides["imgsz"] == 96


@pytest.mark.filterwarnings("ignore:.*learns by steps")
def test_a_merged_model_is_no_larger_and_has_both_replicas_vetoes(trained, taught, tmp_path):
    photos = write_buttons(tmp_path / "photos", 24, seed=0)
    vision.learn(trained, photos, tmp_path / "buttons.pt", absent=["disc"])
    vision.merge(trained, [taught, tmp_path / "buttons.pt"], path := tmp_path / "both.pt")
    assert tiny_yolo.held(path).model.yaml == tiny_yolo.held(taught).model.yaml
    before, after = (stock_names(one, photos.glob("*.png")) for one in (taught, path))
    assert after["disc"] < 0.4 * before["disc"]


def test_ultralytics_sees_a_merged_class_by_its_name_and_no_removed_one(taught, scenes, tmp_path):
    vision.classes(taught, tmp_path / "new.pt", rename={"cross": "disc"}, remove=["bar"])
    model = tiny_yolo.held(tmp_path / "new.pt")
    assert model.names == {0: "(removed) bar", 1: "disc", 2: "disc"}
    results = model.predict([scenes / "test" / f"scene{n}.png" for n in range(10)], verbose=False)
    assert {int(index) for one in results for index in one.boxes.cls} == {1, 2}

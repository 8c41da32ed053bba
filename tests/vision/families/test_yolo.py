"""What is particular to Ultralytics' models. `test_contract.py` has what all families must do."""

import json
import os
import shutil
import subprocess
import sys
import types
from copy import deepcopy

import dill
import numpy as np
import pytest
import tiny_yolo
import torch
from PIL import Image
from scenes import write_scenes
from tiny_yolo import save, untrained
from torch.utils.flop_counter import FlopCounterMode

from orthokeep import InputError, vision
from orthokeep.vision.data import DataSet
from orthokeep.vision.families.pupils import Pupil
from orthokeep.vision.families.yolo.adapter import Yolo
from orthokeep.vision.families.yolo.checkpoint import heads
from orthokeep.vision.families.yolo.library import networks

pytestmark = pytest.mark.filterwarnings("ignore:.*(had no memory|finds no)")


@pytest.fixture(scope="module")
def trained(scenes, once):
    return once("yolo.pt", lambda path: tiny_yolo.write_trained(path, scenes))


@pytest.fixture(scope="module")
def taught(trained, beside_a_cross, once):
    return once("yolo-crosses.pt", lambda path: vision.learn(trained, beside_a_cross, path))


def grown(path, names, out):
    """With random weights in place of a lesson, so that every connection counts."""
    adapter = Yolo.read_file(path)
    adapter.add_classes(names)
    for outlet in adapter.model.outlets():
        torch.nn.init.normal_(outlet.scores.weight, std=3)
        torch.nn.init.normal_(outlet.steering.weight)
    with torch.no_grad():
        adapter.model.branch(adapter.prepare(torch.rand(2, 3, 64, 96))[:-1], noting=True)
    adapter.write_file(out)
    return adapter


def raw_outputs(path, pixels):
    """For each head, from the network that Ultralytics opens."""
    outputs = tiny_yolo.held(path).model(pixels)[1]
    return [outputs["one2many"], outputs["one2one"]] if "one2one" in outputs else [outputs]


def assert_same_scores(after, before):
    """Random weights give scores of any size, so rounding is judged against their spread."""
    torch.testing.assert_close(after, before, atol=0.003 * float(before.std(2).mean()), rtol=0)


def assert_built_by_its_yaml(path):
    network = tiny_yolo.held(path).model
    built = networks().DetectionModel(deepcopy(network.yaml), verbose=False)
    built.load_state_dict(network.state_dict())


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "classes"),
    [("yolov8n", 80), ("yolo11n", 3), ("yolo26n", 120), ("yolov8m", 2)],
)
def test_ultralytics_computes_the_old_scores_and_the_branch(name, classes, tmp_path):
    # The medium scale has widths that are no power of two, and needs only one block to show it.
    scales = {"scales": {"m": [0.1, 0.75, 384]}} if name == "yolov8m" else {}
    old, new = save(untrained(name, classes, **scales), tmp_path / "old.pt"), tmp_path / "new.pt"
    adapter, pixels = grown(old, ["can", "cup"], new), torch.randint(256, (1, 3, 64, 96)) / 255
    assert_built_by_its_yaml(new)

    inputs = adapter.prepare(pixels)
    outputs = adapter.model.branch(inputs[:-1])
    pairs = zip(raw_outputs(old, pixels), raw_outputs(new, pixels), strict=True)
    for head, (before, after) in enumerate(pairs):
        assert_same_scores(after["scores"][:, :classes], before["scores"])
        logits = torch.cat([one.logits[head].flatten(2) for one in outputs], 2)
        assert logits.std() > 0.1
        saved = after["scores"][:, classes:]
        torch.testing.assert_close(saved.sigmoid(), logits.sigmoid(), atol=1e-5, rtol=0.01)
        assert not after["boxes"].allclose(before["boxes"], atol=1e-3)


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_three_lessons_add_under_a_tenth_to_the_work(name, tmp_path):
    def work():
        network = tiny_yolo.held(path).fuse().model
        with FlopCounterMode(display=False) as counter:
            network(torch.zeros(1, 3, 64, 64))
        return counter.get_total_flops()

    path = save(untrained(name, 80), tmp_path / "model.pt")
    before = work()
    for new in ("can", "cup", "lid"):
        grown(path, [new], path)
    assert before < work() < 1.1 * before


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
    assert (further.classes, further.model.added_classes) == (names, 0)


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
    vision.learn(taught, tmp_path / "peas", tmp_path / "two.pt", containing="pea")
    before, after = (tiny_yolo.held(path).model for path in (taught, tmp_path / "two.pt"))
    assert len(after.model) == len(before.model)
    assert_built_by_its_yaml(tmp_path / "two.pt")
    assert vision.evaluate(tmp_path / "two.pt", scenes / "test")["classes"]["cross"]["recall"] > 0.6
    assert vision.evaluate(tmp_path / "two.pt", tmp_path / "peas")["classes"]["pea"]["recall"] > 0.5


def test_changed_weights_count_as_original(taught, tmp_path):
    model = tiny_yolo.held(taught)
    model.save(tmp_path / "rounded.pt")
    assert Yolo.read_file(tmp_path / "rounded.pt").model.added_classes == 1
    heads(model.model)[0].classes[0][-1].weight.data += 0.1
    model.save(tmp_path / "changed.pt")
    assert grown(tmp_path / "changed.pt", ["cup"], tmp_path / "more.pt").model.added_classes == 1
    assert_built_by_its_yaml(tmp_path / "more.pt")


def test_movement_is_reported_once_an_old_class_depends_on_the_branch(
    trained, taught, beside_a_cross, run, tmp_path
):
    more = beside_a_cross, "--limit", 1, "--out", tmp_path / "new.pt"
    assert "scores should be as they were" in run("learn", trained, *more)[1]
    assert "likely to have moved" in run("learn", taught, *more)[1]


def test_labels_of_the_original_classes_are_said_to_teach_nothing(trained, tmp_path):
    write_scenes(tmp_path / "known", 1, seed=0)
    with pytest.warns(UserWarning, match="stay as they are"):
        vision.learn(trained, tmp_path / "known", tmp_path / "same.pt")
    image = tmp_path / "known" / "scene0.png"
    assert vision.predict(tmp_path / "same.pt", image) == vision.predict(trained, image)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*saved fused")
@pytest.mark.parametrize(
    "form", ["half", "ema", "fused", "fused without NMS", "fine-tuned", "ReLU", "early 8.4"]
)
def test_each_form_of_checkpoint_keeps_its_scores(form, tmp_path):
    yaml = {"activation": "nn.ReLU()"} if form == "ReLU" else {}
    network = untrained("yolo26n", 80, **yaml)
    if form == "fine-tuned":  # It keeps the width that its class branch had for 80 classes.
        network, source = untrained("yolo26n", 3), network
        network.load(source, verbose=False)
    if form == "early 8.4":
        network = untrained("yolo11n", 80)
        network.model[9].cv1.act = torch.nn.Identity()
    if form.startswith("fused"):
        network.end2end = form != "fused"
        network.fuse(verbose=False)
    network = network.half() if form == "half" else network
    old = save(network, tmp_path / "old.pt", "ema" if form == "ema" else "model")
    grown(old, ["can"], new := tmp_path / "new.pt")
    assert_built_by_its_yaml(new)
    pixels = torch.rand(1, 3, 64, 64)
    before, after = (raw_outputs(path, pixels)[-1]["scores"] for path in (old, new))
    assert_same_scores(after[:, :-1], before)


def test_settings_that_would_hide_the_new_class_are_dropped(tmp_path):
    settings = {"imgsz": 96, "single_cls": True, "classes": [0]}
    torch.save({"model": untrained("yolo11n", 1), "train_args": settings}, tmp_path / "old.pt")
    grown(tmp_path / "old.pt", ["can"], tmp_path / "new.pt")
    assert tiny_yolo.held(tmp_path / "new.pt").ckpt["train_args"] == {"imgsz": 96}


def test_a_model_saved_as_it_is_has_its_weights_in_the_usual_order(trained, tmp_path):
    """Older releases of Ultralytics cannot fuse the others."""
    vision.load_model(trained).save(tmp_path / "same.pt")
    saved = torch.load(tmp_path / "same.pt", weights_only=False)["model"]
    assert all(weight.is_contiguous() for weight in saved.parameters())


def test_a_file_saved_with_dill_opens(trained, tmp_path):
    torch.save({"model": tiny_yolo.held(trained).model}, tmp_path / "dill.pt", pickle_module=dill)
    assert vision.load_model(tmp_path / "dill.pt").classes == tiny_yolo.OLD


def test_an_old_ultralytics_is_refused(monkeypatch):
    networks()
    monkeypatch.setattr("ultralytics.__version__", "8.4.60")
    with pytest.raises(InputError, match=r"8\.4\.60 is too old"):
        networks.__wrapped__()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("yolo11n-seg", "a segmentation model"),
        ("yolo26n-pose", "a pose model"),
        ("yolov8n-obb", "oriented boxes"),
        ("yolo11n-cls", "a classification model"),
        ("yolov8n-worldv2", "YOLO-World"),
        ("yoloe-11n-seg", "YOLOE"),
        ("rtdetr-l", "RT-DETR"),
        ("yolov10n", "YOLOv10"),
        ("yolov5n", "yolov5n, with a C3 layer"),
    ],
)
def test_other_tasks_and_models_are_refused_by_name(name, said, trained, tmp_path, run):
    network = tiny_yolo.held(trained).model
    network.yaml = networks().yaml_model_load(f"{name}.yaml")
    status, _, error = run("inspect", save(network, tmp_path / "other.pt"))
    assert (status, error.count("\n")) == (2, 1)
    assert "other.pt" in error
    assert said in error


def test_a_file_of_the_yolov5_repository_is_refused_by_name(tmp_path, monkeypatch):
    module = types.ModuleType("models.yolo")
    module.Model = type("Model", (), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, "models", types.ModuleType("models"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(InputError, match="YOLOv5"):
        vision.load_model(save(module.Model(), tmp_path / "v5.pt"))


class Calling:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("way", ["a function", "an allowed class", "the yaml"])
def test_a_file_cannot_run_code(way, trained, tmp_path):
    mark, network = tmp_path / "mark", tiny_yolo.held(trained).model
    network.yaml["activation"] = f"open({str(mark)!r}, 'w')"
    content = {
        "a function": Calling(os.mkdir, str(mark)),
        "an allowed class": Calling(type(network), network.yaml),
        "the yaml": network,
    }
    with torch.serialization.safe_globals([type(network)]):  # as Ultralytics' safe loader leaves it
        with pytest.raises(InputError, match=r"bad\.pt"):
            vision.load_model(save(content[way], tmp_path / "bad.pt"))
        assert type(network) in torch.serialization.get_safe_globals()
    assert not mark.exists()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("cut short", "damaged"),
        ("weights only", "holds no Ultralytics model"),
        ("pruned", "model.0.conv.weight is not what"),
        ("another activation", "model.1.act is not what"),
        ("names", "1 names for 2 class outputs"),
    ],
)
def test_a_faulty_file_is_refused(fault, said, trained, tmp_path):
    network, path = tiny_yolo.held(trained).model, tmp_path / "bad.pt"
    if fault == "pruned":
        network.model[0].conv = torch.nn.Conv2d(3, 4, 3, bias=False)
    if fault == "another activation":
        network.model[1].act = torch.nn.ReLU()
    if fault == "names":
        network.names = {0: "bar"}
    save(network.state_dict() if fault == "weights only" else network, path)
    if fault == "cut short":
        path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=rf"bad\.pt: .*{said}"):
        vision.load_model(path)


def test_telemetry_and_self_installing_are_off(trained, tmp_path):
    script = (
        "import os, sys; from PIL import Image; from orthokeep import vision; was = Image.open;"
        "vision.load_model(sys.argv[1]); from ultralytics import utils;"
        "print(utils.ONLINE, utils.AUTOINSTALL, Image.open is was, os.environ['YOLO_AUTOINSTALL'])"
    )
    environment = os.environ | {"YOLO_CONFIG_DIR": str(tmp_path), "YOLO_AUTOINSTALL": "1"}
    command = [sys.executable, "-c", script, trained]
    assert subprocess.check_output(command, env=environment, text=True) == "False False True 1\n"


def test_joined_branches_give_each_pupils_scores_even_past_the_limit_of_a_width(tmp_path):
    """YOLO11n's yaml lets no layer be wider than 256, and five branches together are."""
    base = save(untrained("yolo11n", 2), tmp_path / "base.pt")
    joined, pupils = Yolo.read_file(base), []
    for index, name in enumerate("vwxyz"):
        adapter = grown(base, [name], tmp_path / f"{name}.pt")
        for level in adapter.model.branch.each_level():
            torch.nn.init.normal_(level.mix.weight, std=0.3)
        adapter.write_file(tmp_path / f"{name}.pt")
        pupils.append(Pupil(adapter, 2, [0, 1, 2 + index], 1.0))
    joined.add_classes(list("vwxyz"))
    joined.join(pupils)
    joined.write_file(tmp_path / "joined.pt")
    pixels = torch.rand(1, 3, 64, 96)
    (after,) = raw_outputs(tmp_path / "joined.pt", pixels)
    for index, name in enumerate("vwxyz"):
        (before,) = raw_outputs(tmp_path / f"{name}.pt", pixels)
        assert_same_scores(after["scores"][:, [0, 1, 2 + index]], before["scores"])
    assert Yolo.read_file(tmp_path / "joined.pt").fixed_classes() == ["class 0", "class 1"]


def test_ultralytics_sees_a_merged_class_by_its_name_and_no_removed_one(taught, scenes, tmp_path):
    vision.classes(taught, tmp_path / "new.pt", rename={"cross": "disc"}, remove=["bar"])
    model = tiny_yolo.held(tmp_path / "new.pt")
    assert model.names == {0: "(removed) bar", 1: "disc", 2: "disc"}
    results = model.predict([scenes / "test" / f"scene{n}.png" for n in range(10)], verbose=False)
    assert {int(index) for one in results for index in one.boxes.cls} == {1, 2}

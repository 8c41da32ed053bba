"""Reading and writing Ultralytics' checkpoints."""

import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import dill
import numpy as np
import pytest
import tiny_yolo
import torch
from scenes import write_scenes
from tiny_yolo import assert_built_by_its_yaml, save, untrained
from torch.utils.flop_counter import FlopCounterMode

from orthokeep import InputError, vision
from orthokeep.vision.models.yolo.adapter import Yolo
from orthokeep.vision.models.yolo.checkpoint import heads
from orthokeep.vision.models.yolo.lesson import activate
from orthokeep.vision.models.yolo.library import networks

pytestmark = pytest.mark.filterwarnings("ignore:.*(had no memory|finds no)")

PIXELS = torch.randint(256, (1, 3, 64, 128), generator=torch.Generator().manual_seed(0)) / 255


@pytest.fixture(scope="module")
def trained(scenes, once):
    return once("yolo.pt", lambda path: tiny_yolo.write_trained(path, scenes))


@torch.no_grad()
def grown(path, names, out, vetoes=2):
    """With random weights in place of a lesson, so that every connection counts."""
    adapter = Yolo.read_file(path)
    adapter.add_classes(names)
    model = adapter.model
    activate(model, range(len(adapter.classes))[-len(names) :])
    for layer in model.student.learning():
        layer.weight *= 1 + 0.1 * torch.randn_like(layer.weight)
    features = model.veto_features(model.frozen(adapter.prepare(PIXELS)[0]))
    weight = torch.randn(vetoes, features.shape[1])
    fired = weight @ features[0].flatten(1)
    scale = 6 / (fired.amax(1) - fired.mean(1))
    lowered = torch.eye(model.original.nc)[:vetoes]
    model.vetoes.extend(weight * scale[:, None], -fired.mean(1) * scale, lowered)
    adapter.write_file(out)
    return adapter


def raw_outputs(path, pixels):
    """For each head, from the network that Ultralytics opens."""
    outputs = tiny_yolo.held(path).model(pixels)[1]
    return [outputs["one2many"], outputs["one2one"]] if "one2one" in outputs else [outputs]


def assert_same_scores(after, before):
    """Random weights give scores of any size, so rounding is judged against their spread."""
    torch.testing.assert_close(after, before, atol=0.003 * float(before.std(2).mean()), rtol=0)


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "classes"),
    [
        *(("yolov3-tiny", 3), ("yolov5n", 80), ("yolov8n-p2", 3), ("yolov8m", 3), ("yolov9t", 3)),
        *(("yolov10n", 3), ("yolo11n", 80), ("yolo12n", 3), ("yolo26n", 120), ("yolo26n-p6", 3)),
    ],
)
def test_ultralytics_computes_the_old_scores_the_vetoes_and_the_student(name, classes, tmp_path):
    # The medium scale has widths that are no power of two, and needs only one block to show it.
    scales = {
        "yolov8m": {"scales": {"m": [0.1, 0.75, 384]}},
        "yolov3-tiny": {"width_multiple": 0.25},
    }
    old = save(untrained(name, classes, **scales.get(name, {})), tmp_path / "old.pt", side=128)
    adapter = grown(old, ["can", "cup"], new := tmp_path / "new.pt")
    assert_built_by_its_yaml(new)

    maps = adapter.model.frozen(adapter.prepare(PIXELS)[0])
    pairs = zip(raw_outputs(old, PIXELS), raw_outputs(new, PIXELS), strict=True)
    for head, ((before, after), own) in enumerate(
        zip(pairs, adapter.model.student(maps), strict=True)
    ):
        cells = before["scores"].shape[2]
        scores, added = after["scores"].split(cells, 2)
        assert_same_scores(scores[:, 2:classes], before["scores"][:, 2:])
        assert_same_scores(after["boxes"][..., :cells], before["boxes"])
        assert (before["scores"][:, :2] - scores[:, :2]).amax(2).min() > 1
        if head == 0:
            assert_same_scores(scores, adapter.model.original_cells(maps).logits.mT)
        assert_same_scores(added[:, classes:], own.logits.mT[:, classes:])
        assert_same_scores(after["boxes"][..., cells:], own.sides.flatten(2).mT)
        assert max(scores[:, classes:].max(), added[:, :classes].max()) < -15

    torch.testing.assert_close(Yolo.read_file(new).model.state_dict(), adapter.model.state_dict())


def test_further_lessons_add_no_work_but_their_classes_rows(tmp_path):
    def work():
        network = tiny_yolo.held(path).fuse().model
        with FlopCounterMode(display=False) as counter:
            network(torch.zeros(1, 3, 64, 64))
        return counter.get_total_flops()

    path = save(untrained("yolo11n", 80), tmp_path / "model.pt")
    each = [work()]
    for new in ("can", "cup", "lid"):
        grown(path, [new], path)
        each.append(work())
    assert each[0] < each[1] < 1.7 * each[0]
    assert each[3] < 1.002 * each[1]


def test_changed_weights_count_as_original(trained, tmp_path):
    grown(trained, ["can"], tmp_path / "taught.pt")
    model = tiny_yolo.held(tmp_path / "taught.pt")
    model.save(tmp_path / "rounded.pt")
    assert Yolo.read_file(tmp_path / "rounded.pt").model.original.nc == 2
    heads(model.model)[0].classes[0][-1].weight.data += 0.1
    model.save(tmp_path / "changed.pt")
    assert grown(tmp_path / "changed.pt", ["cup"], tmp_path / "more.pt").model.original.nc == 3
    assert_built_by_its_yaml(tmp_path / "more.pt")


@pytest.fixture
def released(tmp_path):
    """Two lessons and an edit, by the release that taught a side branch."""
    return shutil.copytree(Path(__file__).parents[2] / "stored" / "yolo-v1", tmp_path / "stored")


def test_a_released_model_predicts_the_same_learns_and_undoes_every_change(released, tmp_path):
    path, states = released / "taught.pt", json.loads((released / "predictions.json").read_text())
    write_scenes(tmp_path / "frames", 4, seed=5)

    def assert_as_it_was(state):
        model = vision.load_model(path)
        assert model.classes == state["classes"]
        for number, expected in enumerate(state["found"]):
            found = model(tmp_path / "frames" / f"scene{number}.png")
            assert found.names == expected["names"]
            np.testing.assert_allclose(
                found.boxes.flatten(), np.ravel(expected["boxes"]), atol=0.01
            )
            np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-3)

    assert_as_it_was(states[-1])
    write_scenes(tmp_path / "bars", 8, seed=1, new=None)
    vision.learn(path, tmp_path / "bars", path, containing="bar")
    assert vision.evaluate(path, tmp_path / "bars")["classes"]["bar"]["recall"] > 0.5
    for state in states[::-1]:
        vision.undo(path, path)
        assert_as_it_was(state)
    assert (vision.history(path), len(tiny_yolo.held(path).model.model)) == ([], 8)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*saved fused")
@pytest.mark.parametrize(
    "form",
    [
        *("half", "ema", "fused", "fused without NMS", "fused YOLOv9", "fused YOLOv10"),
        *("fine-tuned", "ReLU", "early 8.4", "early YOLO12"),
    ],
)
def test_each_form_of_checkpoint_keeps_its_scores(form, tmp_path):
    yaml = {"activation": "nn.ReLU()"} if form == "ReLU" else {}
    names = {"YOLOv9": "yolov9t", "YOLOv10": "yolov10n", "YOLO12": "yolo12n"}
    network = untrained(names.get(form.split()[-1], "yolo26n"), 80, **yaml)
    if form == "early YOLO12":
        conv = network.model[6].m[0][0].attn.pe.conv
        conv.bias = torch.nn.Parameter(torch.randn(conv.out_channels))
    if form == "fine-tuned":  # It keeps the width that its class branch had for 80 classes.
        network, source = untrained("yolo26n", 3), network
        network.load(source, verbose=False)
    if form == "early 8.4":
        network = untrained("yolo11n", 80)
        network.model[9].cv1.act = torch.nn.Identity()
    if form.startswith("fused"):
        network.end2end = form in ("fused without NMS", "fused YOLOv10")
        network.fuse(verbose=False)
    network = network.half() if form == "half" else network
    old = save(network, tmp_path / "old.pt", "ema" if form == "ema" else "model")
    grown(old, ["can"], new := tmp_path / "new.pt", vetoes=0)
    assert_built_by_its_yaml(new)
    pixels = torch.rand(1, 3, 64, 64)
    before, after = (raw_outputs(path, pixels)[-1]["scores"] for path in (old, new))
    assert_same_scores(after[:, :-1, : before.shape[2]], before)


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
    ],
)
def test_other_tasks_and_models_are_refused_by_name(name, said, trained, tmp_path, run):
    network = tiny_yolo.held(trained).model
    network.yaml = networks().yaml_model_load(f"{name}.yaml")
    status, _, error = run("inspect", save(network, tmp_path / "other.pt"))
    assert (status, error.count("\n")) == (2, 1)
    assert "other.pt" in error
    assert said in error


@pytest.mark.parametrize("layer", ["torch_safe_load", "DetectionModel", "TorchVision", "nn.init"])
def test_a_row_may_name_only_a_layer(layer, trained, tmp_path):
    network = tiny_yolo.held(trained).model
    network.yaml["backbone"][1][2] = layer
    with pytest.raises(InputError, match=f"with a {layer} layer"):
        vision.load_model(save(network, tmp_path / "odd.pt"))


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


def test_transforms_among_its_arguments_are_dropped_and_not_run(trained, tmp_path):
    mark, network = tmp_path / "mark", tiny_yolo.held(trained).model
    transforms = [Calling(shutil.copy, __file__, str(mark)), np.random.default_rng(0)]
    network.args = {"augmentations": transforms, "imgsz": 96}
    vision.load_model(save(network, tmp_path / "old.pt")).save(tmp_path / "new.pt")
    assert "augmentations" not in tiny_yolo.held(tmp_path / "new.pt").ckpt["train_args"]
    assert not mark.exists()


@torch.no_grad()
def test_a_yolov8_with_the_head_of_yolo11_opens_and_grows(tmp_path):
    network = untrained("yolov8n", 3)
    network.model[-1].cv3 = untrained("yolo11n", 3).model[-1].cv3
    adapter = grown(
        old := save(network, tmp_path / "old.pt", side=128), ["can"], tmp_path / "new.pt"
    )
    (before,), (after,) = (raw_outputs(one, PIXELS) for one in (old, tmp_path / "new.pt"))
    assert_same_scores(
        after["scores"][:, 2:3, : before["scores"].shape[2]], before["scores"][:, 2:]
    )
    again = Yolo.read_file(tmp_path / "new.pt")
    torch.testing.assert_close(again.model.state_dict(), adapter.model.state_dict())


def test_an_unstripped_distillation_gives_its_student(tmp_path):
    from ultralytics.nn.distill_model import DistillationModel

    student = untrained("yolo11n", 3)
    student.args = types.SimpleNamespace(imgsz=64, dis=1.0)
    pair = DistillationModel(untrained("yolo11n", 3), student)
    student.args = vars(student.args)
    opened = Yolo.read_file(save(pair, tmp_path / "last.pt", "ema")).model.original
    torch.testing.assert_close(opened.model[0].conv.weight, student.model[0].conv.weight)


def test_a_pointer_and_code_from_dill_are_refused_for_what_they_are(trained, tmp_path):
    (path := tmp_path / "best.pt").write_text(
        f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * 'a'}\nsize 6200000\n"
    )
    with pytest.raises(InputError, match=r"best\.pt: is a Git LFS pointer.*git lfs pull"):
        vision.load_model(path)
    torch.save({"model": tiny_yolo.held(trained).model, "rate": lambda: 1}, path, dill)
    with pytest.raises(InputError, match=r"best\.pt: refused, since dill has stored code"):
        vision.load_model(path)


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

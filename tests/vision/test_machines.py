"""Terminals, devices and backbones that are not the usual ones."""

import io
import os
import sys
from unittest.mock import patch

import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from scenes import write_class_folders, write_scenes

from orthokeep import InputError, vision
from orthokeep.cli import main
from orthokeep.io import files, tensorfile
from orthokeep.vision.devices import choose_device
from orthokeep.vision.models.classifier.preprocessing import preprocessing_of
from orthokeep.vision.models.own.backbones import make_backbone
from orthokeep.vision.models.own.detector import TunedDetector
from orthokeep.vision.runtime import seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*(truncated|too few images)")


def test_odd_names_reach_a_windows_terminal_as_text(base_model, scenes, tmp_path, monkeypatch):
    model = vision.load_model(base_model)
    model.adapter.classes = ["缶\x1b[2J", "a\nb"]
    model.save(tmp_path / "model")
    (photos := tmp_path / "photos").mkdir()
    for name in ("scene0.png", "scene2.png", "scene4.png"):
        (photos / os.fsdecode(b"caf\xe9" + name.encode())).write_bytes(
            (scenes / "test" / name).read_bytes()
        )
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    for arguments in (["inspect"], ["predict", str(photos), "--out", str(tmp_path / "out")]):
        monkeypatch.setattr(
            sys, "argv", ["", arguments[0], str(tmp_path / "model"), *arguments[1:]]
        )
        with pytest.raises(SystemExit, match="0"):
            main()
    sys.stdout.flush()
    assert b"\x1b" not in printed.getvalue()
    assert rb"\u7f36\x1b[2J, a\nb" in printed.getvalue()
    assert rb"caf\udce9scene0.png" in printed.getvalue()


def test_a_latin_1_file_name_is_learned_recorded_and_reported(base_model, tmp_path):
    write_scenes(data := tmp_path / os.fsdecode(b"d\xe9j\xe0"), 2, seed=0)
    for path in data.glob("scene1.*"):
        path.rename(path.with_stem(os.fsdecode(b"caf\xe9")))
    vision.learn(base_model, data, tmp_path / "new", report=tmp_path / "page.html")
    assert vision.history(tmp_path / "new")[0]["images"] == [r"caf\udce9.png", "scene0.png"]


def test_a_card_that_does_not_work_is_left_alone(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("the driver is too old")

    for name, value in (("is_available", True), ("device_count", 1), ("is_initialized", False)):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "_lazy_init", broken)
    with seeded(0), pytest.warns(UserWarning, match="using the CPU"):
        assert choose_device(None) == choose_device("cpu") == torch.device("cpu")


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("inception_v3", "a cell for every 8 pixels"),
        ("maxvit_pico_rw_256", "fails on a trial image"),
    ],
)
def test_a_backbone_that_cannot_serve_is_refused_before_training(
    scenes, tmp_path, backbone, message
):
    with pytest.raises(InputError, match=f"{backbone}.*{message}"):
        vision.train(scenes, tmp_path / "model", backbone=backbone, describer="none")


@pytest.mark.usefixtures("offline")
def test_a_network_with_shared_weights_is_saved(tmp_path):
    photos = write_class_folders(tmp_path / "photos", ["bar", "disc"], 1, seed=0)
    vision.train(photos, tmp_path / "model", backbone="coat_lite_tiny")
    assert vision.load_model(tmp_path / "model").classes == ["bar", "disc"]


def test_a_backbone_with_tensorflows_padding_exports_for_any_size(tmp_path):
    backbone = make_backbone("tf_mobilenetv3_small_minimal_100", download=False)
    detector = TunedDetector(backbone, ["a"], 96)
    detector.threshold = 0.02
    torch.nn.init.constant_(detector.correction.bias, 3)
    vision.export(detector, tmp_path / "model.onnx")
    frame = torch.randint(255, (96, 50, 3), dtype=torch.uint8).numpy()
    scores = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": frame})[1]
    assert scores[0] == pytest.approx(vision.load_model(detector)(frame).scores[0], abs=1e-3)


def test_a_timm_folder_opens_as_timm_saves_it_by_default(tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet", num_classes=3), tmp_path)
    assert vision.load_model(tmp_path).classes == ["0", "1", "2"]
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    torch.save({"weight": os.getcwd}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin: .*hold code"):
        vision.load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "side"),
    [
        ("resnet18", {}, 224),
        ("inception_v3", {"aux_logits": False, "init_weights": False}, 299),
        ("efficientnet_b0", {}, 224),
        ("efficientnet_b3", {}, 300),
        ("swin_v2_t", {}, 256),
        ("vit_b_16", {"image_size": 384}, 384),
    ],
)
def test_torchvisions_classifiers_get_the_size_that_they_expect(name, options, side):
    with torch.device("meta"):
        model = torchvision.models.get_model(name, num_classes=3, **options)
    assert preprocessing_of(model)(Image.new("RGB", (50, 40))).shape == (3, side, side)


def test_an_absurd_image_size_is_refused(base_model, scenes, tmp_path):
    with pytest.raises(InputError, match="at most 4096, not 100000"):
        vision.train(scenes, tmp_path / "model", image_size=100_000)
    section = tensorfile.read(base_model, "detector", 3)
    section.header["image_size"] = 100_000
    tensorfile.write(tmp_path / "model", {"detector": section})
    with pytest.raises(InputError, match=r"model: image_size: .* 8192"):
        vision.load_model(tmp_path / "model")


def test_a_files_folder_is_synced_once_the_file_is_in_place(tmp_path):
    synced = []

    def note(descriptor):
        synced.append((os.fstat(descriptor).st_ino, (tmp_path / "a").exists()))

    with patch.object(os, "fsync", note):
        files.write_text(tmp_path / "a", "")
    assert synced[-1] == (tmp_path.stat().st_ino, True)

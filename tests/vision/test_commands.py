"""The commands, end to end, on drawn shapes."""

import json
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import timm
import torch
from dense import METHODS
from PIL import Image, ImageChops
from safetensors.torch import load_file
from scenes import write_scenes
from torchvision.ops import box_iou

import orthokeep
from orthokeep import vision
from orthokeep.vision.data import DataSet
from orthokeep.vision.data.images import SUFFIXES
from orthokeep.vision.models.model import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")
STORED = Path(__file__).parents[1] / "stored"


def f1_by_class(model, data):
    return {name: s["f1"] for name, s in vision.evaluate(model, data)["classes"].items()}


def renamed(source, target, old, new):
    shutil.copytree(source, target)
    for label in target.glob("*.xml"):
        label.write_text(label.read_text().replace(f">{old}<", f">{new}<"))
    return target


def test_learn_adds_a_class_and_keeps_the_old_ones(run, base_model, scenes, tmp_path):
    new = tmp_path / "new.safetensors"
    status, out, _ = run(
        "learn", base_model, scenes, "--containing", "cross", "--limit", 100, "--out", new
    )
    assert (status, out.splitlines()[0]) == (0, "Learned from 100 images. New classes: cross.")
    assert f1_by_class(base_model, scenes)["cross"] == 0
    assert min(f1_by_class(new, scenes).values()) > 0.85
    about = json.loads(run("inspect", new, "--json")[1])
    assert (about["classes"], about["tasks"]) == (["bar", "disc", "cross"], 2)
    assert sum(about["layers"].values()) == orthokeep.load(new).nbytes <= 8e6


def test_the_same_seed_gives_the_same_model(base_model, scenes, tmp_path):
    for name, seed in zip("abc", (1, 1, 2), strict=True):
        vision.learn(base_model, scenes, tmp_path / name, limit=3, seed=seed)
    a, b, c = (load_file(tmp_path / name)["detector/classifier.weight"] for name in "abc")
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


@pytest.mark.parametrize("method", METHODS)
def test_remember_changes_the_method_and_not_the_weights(run, base_model, tmp_path, method):
    write_scenes(tmp_path / "few", 8, seed=3)
    out = tmp_path / "model.safetensors"
    status, _, err = run("remember", base_model, tmp_path / "few", "--method", method, "--out", out)
    assert status == 0
    assert "skipped images with classes that the model lacks (cross): 4" in err
    before, after = (Model.load(path, torch.device("cpu")) for path in (base_model, out))
    torch.testing.assert_close(
        before.adapter.state_dict(), after.adapter.state_dict(), atol=0, rtol=0
    )
    assert vision.learn(out, tmp_path / "few", out)["method"] == method


def test_a_timm_backbone_is_tuned_once_and_needs_no_download_later(tmp_path, monkeypatch):
    create, downloaded = timm.create_model, []

    def create_offline(name, pretrained, **options):
        model = create(name, pretrained=False, **options)
        if pretrained:
            downloaded.append(deepcopy(model.state_dict()))
        return model

    monkeypatch.setattr(timm, "create_model", create_offline)
    monkeypatch.setattr("orthokeep.vision.learning.training.tuning._LEAST_STEPS", 10)
    write_scenes(tmp_path / "data", 16, seed=0)
    base, new = tmp_path / "base", tmp_path / "new"
    options = {"backbone": "test_resnet", "describer": "test_vit", "budget": "1MB", "quick": True}
    vision.train(tmp_path / "data", base, exclude=["cross"], **options)
    vision.learn(base, tmp_path / "data", new, limit=4)
    before, after = load_file(base), load_file(new)
    changed = {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])}
    assert {key for key in changed if key.startswith("detector")} == {
        "detector/finder",
        "detector/classifier",
    }
    assert orthokeep.load(new).nbytes <= 1e6

    backbone, describer = downloaded
    for part, weights, key, kept in (
        ("backbone", backbone, "layer1.0.conv1.weight", True),
        ("backbone", backbone, "layer2.0.conv1.weight", False),
        ("describer", describer, "blocks.5.mlp.fc1.weight", True),
    ):
        assert torch.equal(before[f"detector/{part}.net.{key}"], weights[key].half()) == kept


def test_evaluate_json(run, base_model, scenes):
    scores = json.loads(run("evaluate", base_model, scenes, "--json")[1])
    assert list(scores) == [
        "f1",
        "map50",
        "classes",
        "confusion",
        "map",
        "map75",
        "unknown_classes",
    ]
    assert scores["confusion"]["labels"] == ["bar", "disc", "cross", "background"]
    assert sum(scores["confusion"]["counts"][2]) == 40
    assert f"F1 {scores['f1']:.3f}" in run("evaluate", base_model, scenes / "test")[1]


def test_predict_answers_in_the_original_pixels(run, base_model, scenes, tmp_path):
    sample = DataSet(scenes).testing()[0]
    large = Image.open(sample.image).resize((480, 320))
    large.save(tmp_path / "[b]large.png")
    _, out, _ = run("predict", base_model, tmp_path, "--json", "--out", tmp_path / "drawn")
    found = sorted(json.loads(out), key=lambda one: one["box"])
    assert [list(one) for one in found] == [["image", "class", "score", "box"]] * 2
    assert tuple(one["class"] for one in found) == sample.names
    overlap = box_iou(torch.tensor([one["box"] for one in found]), 5 * torch.tensor(sample.boxes))
    assert overlap.diag().min() > 0.6
    assert ImageChops.difference(Image.open(tmp_path / "drawn/[b]large.png"), large).getbbox()
    assert "[b]large.png" in run("predict", base_model, tmp_path)[1]


@pytest.mark.parametrize("suffix", sorted(SUFFIXES))
def test_predict_on_an_empty_scene(run, base_model, tmp_path, suffix):
    Image.new("RGB", (96, 64), (40, 40, 40)).save(tmp_path / f"a{suffix}", compression="tiff_lzw")
    assert run("predict", base_model, tmp_path, "--json", "--out", tmp_path / "drawn")[:2] == (
        0,
        "[]\n",
    )


@pytest.mark.parametrize("name", ["model-v1", "frozen-detector-v1", "detector-v2", "detector-v3"])
def test_a_stored_model_detects_as_when_it_was_written(tmp_path, name):
    write_scenes(tmp_path / "data", 1, seed=7)
    found = vision.predict(model := STORED / f"{name}.safetensors", tmp_path / "data")
    expected = json.loads((STORED / f"{name}-predictions.json").read_text())
    assert [one["class"] for one in found] == [one["class"] for one in expected] != []
    for one, wanted in zip(found, expected, strict=True):
        assert [one["score"], *one["box"]] == pytest.approx(
            [wanted["score"], *wanted["box"]], rel=0.01
        )
    assert vision.learn(model, tmp_path / "data", tmp_path / "new")["images"] == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train nowhere --out model", "nowhere: no such folder"),
        ("train empty --out model", "empty: found no Pascal VOC, YOLO, COCO, CVAT, "),
        ("train data --exclude metal --out model", "has no class 'metal'; it has bar, cross, disc"),
        ("train data --method best --out model", "'best' is not one of"),
        ("train data --device abacus --out model", "device 'abacus' is not available"),
        ("train data --backbone tiny --method full --budget 1MB --out model", "too small"),
        ("train data --backbone tiny --budget 10 --out model", "too small"),
        ("train data --out empty", "empty: is a folder"),
        ("train data --out model/inside", "cannot write into"),
        ("learn model data --containing metal --out model", "has no class 'metal'"),
        ("learn model data --limit 0 --out model", "limit must be at least 1"),
        ("learn model data --labels some --out model", "labels must be auto, all or new"),
        ("learn model data --max-forgetting 0.1 --out model", "give --check"),
        ("learn model data --check data --max-forgetting 5 --out model", "from 0 to 1, not 5"),
        ("learn model data --check nowhere --out model", "nowhere: no such folder"),
        ("learn model cut-image --out model", "scene2.png: cannot read the image"),
        ("learn model capitals --out model", "has the class 'Disc' and the model 'disc'"),
        ("learn cut-model data --out model", "cut-model: cut off"),
        ("learn overflowing data --containing bar --out model", ".png: the loss is not finite"),
        ("remember model capitals --out model", "has the class 'Disc' and the model 'disc'"),
        ("remember model rings --out model", "no usable image shows"),
        ("evaluate model data --split val", "has no val split"),
        ("predict model missing.jpg", "missing.jpg: no such image"),
        ("predict model data --out data", "would replace the images"),
        ("inspect memory", "memory: holds no orthokeep detector"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(
    run, base_model, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    content = base_model.read_bytes()
    Path("model").write_bytes(content)
    Path("cut-model").write_bytes(content[: len(content) // 2])
    Path("empty").mkdir()
    shutil.copy(STORED / "memory-v1-input.safetensors", "memory")
    write_scenes(Path("data"), 8, seed=0)
    renamed(Path("data"), Path("capitals"), "disc", "Disc")
    renamed(Path("data"), Path("rings"), "disc", "ring")
    shutil.copytree("data", "cut-image")
    Path("cut-image/scene2.png").write_bytes(Path("data/scene2.png").read_bytes()[:200])
    if "overflowing" in command:
        model = Model.load("model", torch.device("cpu"))
        model.adapter.backbone.stages[0][0].weight.data.fill_(6e4)
        model.adapter.backbone.std.fill_(1e-37)
        model.save("overflowing")

    status, out, err = run(*command.split())
    assert (status, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) == 1
    assert Path("model").read_bytes() == content

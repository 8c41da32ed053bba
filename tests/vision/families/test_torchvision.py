"""`add_classes` on torchvision's detectors, and a memory from unlabelled images."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from scenes import write_scenes
from tiny_torchvision import OLD, small
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import mobilenet_backbone

import orthokeep
from orthokeep import vision
from orthokeep.io.tensorfile import Section
from orthokeep.vision.data import DataSet
from orthokeep.vision.models.registry import adapted
from orthokeep.vision.models.torchvision import SingleStage, TwoStage

pytestmark = pytest.mark.filterwarnings("ignore:.*(truncated|skipped images|finds no)")


@pytest.mark.parametrize("family", ["fcos", "retinanet", "faster"])
def test_growing_leaves_the_old_outputs_and_gives_a_model_of_the_same_kind(family):
    adapter = adapted(small(family, 3), OLD, None)
    (layer,) = adapter.class_layers()
    before = layer.weight.unflatten(0, (-1, 3)).clone()
    adapter.add_classes(["cross", "ring"])
    assert torch.equal(layer.weight.unflatten(0, (-1, 5))[:, :3], before)
    twin = small(family, 5).eval()
    twin.load_state_dict(adapter.model.state_dict())
    image = [torch.rand(3, 64, 96)]
    torch.testing.assert_close(adapter.model(image), twin(image))


def test_a_memory_that_tells_rows_apart_cannot_follow_anchors(tmp_path):
    write_scenes(tmp_path / "data", 4, seed=0)
    model = small("retinanet", 3)
    memory = vision.remember(model, tmp_path / "data", classes=OLD, method="fisher")
    with pytest.raises(orthokeep.InputError, match="repeat for each anchor"):
        vision.add_classes(model, memory, tmp_path / "data")


@pytest.mark.parametrize("model", ["base_model", "basic"])
def test_our_detector_remembers_unlabelled_images(request, model, scenes, beside_a_cross, tmp_path):
    (tmp_path / "day 1").mkdir()
    for sample in DataSet(scenes).training()[:80:2]:
        shutil.copy(sample.image, tmp_path / "day 1")
    path = tmp_path / "model"
    assert vision.remember(request.getfixturevalue(model), tmp_path, path)["self_labelled"]
    vision.learn(path, beside_a_cross, path)
    assert min(one["f1"] for one in vision.evaluate(path, scenes)["classes"].values()) > 0.5


def test_a_stock_detector_goes_into_a_file_that_the_commands_open(
    run, scenes, beside_a_cross, tmp_path
):
    """With settings of its own, and the frozen BatchNorm that pretrained weights come with."""
    backbone = mobilenet_backbone(backbone_name="mobilenet_v3_large", weights=None, fpn=True)
    anchors = AnchorGenerator(((16, 24, 32, 48, 64),) * 3, ((0.5, 1.0, 2.0),) * 3)
    options = {"min_size": 64, "max_size": 96, "image_mean": [0.1, 0.2, 0.3]}
    options |= {"box_score_thresh": 0.2, "rpn_post_nms_top_n_test": 7}
    options |= {"rpn_post_nms_top_n_train": 7, "box_batch_size_per_image": 8}
    model = detection.FasterRCNN(backbone, 3, rpn_anchor_generator=anchors, **options).eval()
    loaded, image = vision.load_model(model, classes=OLD), beside_a_cross / "0.png"
    loaded.save(path := tmp_path / "model.safetensors")
    expected, found = (one(image, threshold=0) for one in (loaded, vision.load_model(path)))
    assert 0 < len(found) <= 14
    torch.testing.assert_close((found.boxes, found.scores), (expected.boxes, expected.scores))
    assert "none yet" in run("inspect", path)[1]
    (tmp_path / "old").mkdir()
    for name in ("0.png", "0.xml"):
        shutil.copy(scenes / "train" / f"scene{name}", tmp_path / "old")
    assert run("remember", path, tmp_path / "old", "--method", "fisher", "--out", path)[0] == 0
    status, out, _ = run("learn", path, beside_a_cross, "--limit", 1, "--out", path)
    assert (status, "New classes: cross" in out) == (0, True)
    assert vision.inspect(path)["classes"] == [*OLD, "cross"]


@pytest.mark.parametrize("family", [SingleStage, TwoStage])
def test_a_version_1_header_builds_its_network(family, monkeypatch):
    """The weights are left out, since even the smallest stock detector has 70 MB."""
    monkeypatch.setattr("orthokeep.vision.models.torchvision.load_weights", lambda *_: None)
    stored = Path(__file__).parents[2] / "stored" / f"{family.file_section}-v1-header.json"
    adapter = family.from_section(Section(1, json.loads(stored.read_text()), {}))
    assert (adapter.classes, family.outputs_of(adapter.model)) == (["background", "can"], 2)
    assert adapter.model.transform.max_size == 500

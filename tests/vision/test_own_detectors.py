"""`add_classes` on torchvision's detectors, and a memory from unlabelled images."""

import shutil

import pytest
import torch
from scenes import write_scenes
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import MultiScaleRoIAlign

import orthokeep
from orthokeep import vision
from orthokeep.vision.data import DataSet
from orthokeep.vision.families.registry import adapted
from orthokeep.vision.inference.detection import score
from orthokeep.vision.inference.views import view_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(truncated|skipped images|finds no)")
OLD = ["background", "bar", "disc"]


def small(family, outputs):
    backbone = nn.Sequential()
    for inputs, width, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 2), (32, 32, 1)):
        backbone.extend([nn.Conv2d(inputs, width, 3, stride, 1), nn.BatchNorm2d(width), nn.ReLU()])
    backbone.out_channels, sizes = 32, {"min_size": 64, "max_size": 96}
    if family == "fcos":
        anchors, head = AnchorGenerator(((8,),), ((1.0,),)), FCOSHead(32, 1, outputs, 2)
        return detection.FCOS(backbone, outputs, anchor_generator=anchors, head=head, **sizes)
    anchors = AnchorGenerator(((22,),), ((0.5, 1.0),))
    if family == "retinanet":
        return detection.RetinaNet(backbone, outputs, anchor_generator=anchors, **sizes)
    return detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 1),
        box_head=TwoMLPHead(32 * 9, 64),
        box_predictor=FastRCNNPredictor(64, outputs),
        box_batch_size_per_image=32,
        **sizes,
    )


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


@pytest.mark.parametrize("family", ["fcos", "faster"])
def test_a_detector_learns_a_class_from_its_labels_alone(family, scenes, beside_a_cross, tmp_path):
    model, dataset = small(family, 3), DataSet(scenes)
    eye, optimizer = adapted(model, OLD, None), torch.optim.Adam(model.parameters(), 3e-3)
    views = [view_of(eye, sample) for sample in dataset.training()[::2]]
    examples = [(view.pixels() / 255, view.objects(eye)) for view in views]
    for step in range(150):
        images, truth = zip(*examples[step % 30 :: 30], strict=True)
        optimizer.zero_grad()
        sum(model(images, [{"boxes": b, "labels": c} for b, c in truth]).values()).backward()
        optimizer.step()
    (tmp_path / "old").mkdir()
    for view in views[:40]:
        shutil.copy(view.sample.image, tmp_path / "old")

    memory = vision.remember(model, tmp_path / "old", classes=OLD)
    larger = vision.add_classes(model, memory, beside_a_cross)
    before, after = (
        score(adapted(one, names, None), dataset.testing())["classes"]
        for one, names in ((model, OLD), (larger, [*OLD, "cross"]))
    )
    assert after["cross"]["f1"] > 0.6
    assert all(after[name]["recall"] > before[name]["recall"] - 0.15 > 0.5 for name in OLD[1:])
    torch.testing.assert_close(larger.backbone.state_dict(), model.backbone.state_dict())
    assert vision.remember(larger, beside_a_cross, previous=memory).classes == (*OLD, "cross")


def test_a_memory_that_tells_rows_apart_cannot_follow_anchors(tmp_path):
    write_scenes(tmp_path / "data", 4, seed=0)
    model = small("retinanet", 3)
    memory = vision.remember(model, tmp_path / "data", classes=OLD, method="fisher")
    with pytest.raises(orthokeep.InputError, match="repeat for each anchor"):
        vision.add_classes(model, memory, tmp_path / "data")


@pytest.mark.parametrize("model", ["frozen", "base_model"])
def test_our_detector_remembers_unlabelled_images(request, model, scenes, beside_a_cross, tmp_path):
    (tmp_path / "day 1").mkdir()
    for sample in DataSet(scenes).training()[:80:2]:
        shutil.copy(sample.image, tmp_path / "day 1")
    path = tmp_path / "model"
    assert vision.remember(request.getfixturevalue(model), tmp_path, path)["self_labelled"]
    vision.learn(path, beside_a_cross, path)
    assert min(one["f1"] for one in vision.evaluate(path, scenes)["classes"].values()) > 0.75

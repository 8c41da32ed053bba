"""Class folders in the commands, and `add_classes` on a user's classifier."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from scenes import write_class_folders
from torch import nn
from torchvision import transforms

import orthokeep
from orthokeep import InputError, study, vision

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")
STORED = Path(__file__).parents[2] / "stored"
OLD, ALL = ["bar", "disc"], ["bar", "disc", "cross"]
PREPARE = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_class_folders(root / "all/train", ALL, 24, seed=0)
    write_class_folders(root / "all/test", ALL, 10, seed=1)
    write_class_folders(root / "old", OLD, 16, seed=2)
    write_class_folders(root / "new", ["cross"], 16, seed=3)
    write_class_folders(root / "newer", ["ring"], 16, seed=4)
    (root / "flat").mkdir()
    for image in (root / "old").glob("*/*"):
        shutil.copy(image, root / "flat" / f"{image.parent.name}{image.name}")
    return root


@pytest.fixture(scope="module")
def classifier(photos, offline):
    path = photos / "base.safetensors"
    vision.train(photos / "all", path, exclude=["cross"], backbone="test_resnet", image_size=64)
    return path


def table(folder, classes):
    images = [path for name in classes for path in sorted((folder / name).iterdir())]
    labels = torch.tensor([classes.index(path.parent.name) for path in images])
    return torch.stack([PREPARE(Image.open(path)) for path in images]), labels


def accuracy(model, folder, classes):
    x, y = table(folder, classes)
    return (model.eval()(x).argmax(1) == y).float().mean()


def taught(model, photos):
    """As a user would train it."""
    x, y = table(photos / "all/train", OLD)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(25):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.optim.swa_utils.update_bn([x], model)
    return model


@pytest.fixture(scope="module")
def own(photos):
    torch.manual_seed(0)
    return taught(timm.create_model("test_resnet", num_classes=2), photos)


def test_the_commands_make_and_use_a_classifier(run, classifier, photos, tmp_path):
    new = tmp_path / "new"
    status, out, _ = run(
        "learn", classifier, photos / "new", "--check", photos / "all", "--out", new
    )
    assert (status, "filled in" in out) == (0, False)
    scores = json.loads(run("evaluate", new, photos / "all", "--json")[1])
    assert scores["f1"] > 0.9 > vision.evaluate(classifier, photos / "all")["f1"]
    assert scores["confusion"]["counts"][-1] == [0] * 4
    found = json.loads(
        run("predict", new, photos / "all/test/cross", "--json", "--out", tmp_path)[1]
    )
    assert [list(one) for one in found] == [["image", "class", "score"]] * 10
    assert {one["class"] for one in found} == {"cross"}
    assert "x0" not in run("predict", new, photos / "all/test/cross")[1]
    assert (vision.inspect(new)["kind"], vision.inspect(new)["classes"]) == ("classifier", ALL)


def test_compare_takes_class_folders(photos, offline, tmp_path):
    methods = ["auto", "output", "replay", "retrain"]
    options = {"backbone": "test_resnet", "image_size": 32, "stream": "new", "limit": 8}
    results = study.compare(photos / "all", tmp_path, new="cross", methods=methods, **options)
    assert list(results["methods"]) == methods
    assert results["methods"]["auto"]["f1"] > results["before"]["f1"] + 0.2


def test_remember_takes_unlabelled_images_and_a_timm_folder(run, own, photos, tmp_path):
    config = {"label_names": OLD, "pretrained_cfg": {"input_size": [3, 32, 32], "crop_pct": 1}}
    config["pretrained_cfg"] |= {"crop_mode": "squash", "mean": [0] * 3, "std": [1] * 3}
    timm.models._hub.save_for_hf(own, tmp_path / "timm", config, safe_serialization=True)
    path = tmp_path / "model"
    status, out, _ = run("remember", tmp_path / "timm", photos / "flat", "--out", path)
    assert (status, "32 images, with the model's own predictions" in out) == (0, True)
    vision.learn(path, photos / "new", path)
    assert vision.evaluate(path, photos / "all")["f1"] > 0.9


@pytest.mark.parametrize("scene", ["old", "flat"])
def test_add_classes_one_at_a_time_keeps_the_old_rows(own, photos, tmp_path, scene):
    own.train().conv1.requires_grad_(False)
    before = {key: value.clone() for key, value in own.state_dict().items()}
    vision.remember(own, photos / scene, classes=OLD, transform=PREPARE).save(tmp_path / "memory")
    memory = orthokeep.load(tmp_path / "memory")
    larger = vision.add_classes(own, memory, photos / "new", transform=PREPARE)
    torch.testing.assert_close(own.state_dict(), before, rtol=0, atol=0)
    assert (type(larger), larger.num_classes, larger.training) == (type(own), 3, True)
    assert [p.requires_grad for p in larger.parameters()] == [
        p.requires_grad for p in own.parameters()
    ]
    assert torch.equal(larger.fc.weight[:2], own.fc.weight)
    timm.create_model("test_resnet", num_classes=3).load_state_dict(larger.state_dict())
    assert accuracy(larger, photos / "all/test", ALL) > 0.9

    with pytest.raises(InputError, match="3 class outputs, but 2 classes"):
        vision.add_classes(larger, memory, photos / "newer", transform=PREPARE)
    memory = vision.remember(larger, photos / "new", previous=memory, transform=PREPARE)
    assert memory.classes == tuple(ALL)
    largest = vision.add_classes(larger, memory, photos / "newer", transform=PREPARE)
    assert accuracy(largest, photos / "all/test", ALL) > 0.9
    assert (largest(table(photos / "newer", ["ring"])[0]).argmax(1) == 3).float().mean() > 0.9


def test_a_memory_from_the_core_serves_too(own, photos):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    memory = orthokeep.remember(own, [table(photos / "all/train", OLD)], loss)
    larger = vision.add_classes(own, memory, photos / "new", transform=PREPARE)
    assert accuracy(larger, photos / "all/test", ALL) > 0.85
    memory = vision.remember(larger, photos / "new", previous=memory, transform=PREPARE)
    assert memory.classes == ("0", "1", "cross")


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5"])
def test_a_torchvision_classifier_keeps_outputs_that_the_scene_never_shows(name, photos):
    model = torchvision.models.get_model(name, num_classes=20).eval()
    with pytest.warns(UserWarning, match="the model finds no"):
        memory = vision.remember(model, photos / "flat", transform=PREPARE)
    # With random weights, it cannot tell the new class from the one that it gives every image.
    larger = vision.add_classes(model, memory, photos / "new", transform=PREPARE, force=True)
    x = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(larger(x)[:, :20], model(x))
    torchvision.models.get_model(name, num_classes=21).load_state_dict(larger.state_dict())


def test_the_guard_refuses_a_class_that_is_an_old_one(own, photos, tmp_path):
    shutil.copytree(photos / "old/disc", tmp_path / "ball")
    memory = vision.remember(own, photos / "old", classes=OLD, transform=PREPARE)
    with pytest.raises(orthokeep.ForgettingError, match="would fall from"):
        vision.add_classes(own, memory, tmp_path, transform=PREPARE, check=photos / "all")
    with pytest.raises(orthokeep.ForgettingError, match="disc's F1 would likely fall"):
        vision.add_classes(own, memory, tmp_path, transform=PREPARE)


def test_what_does_not_fit_is_refused(own, classifier, base_model, photos, scenes, tmp_path):
    shutil.copytree(photos / "flat", tmp_path / "unlabelled/images")
    ends_in_softmax = nn.Sequential(nn.Flatten(), nn.Linear(3072, 2), nn.Softmax(1))
    for message, call in {
        "a classifier needs a folder": lambda: vision.evaluate(classifier, scenes),
        "boxes for a detector": lambda: vision.learn(base_model, photos / "new", tmp_path / "m"),
        "two class folders": lambda: vision.train(photos / "new", tmp_path / "m"),
        "not a timm model": lambda: vision.train(photos / "all", tmp_path / "m", backbone="tiny"),
        "found no Pascal VOC": lambda: vision.train(tmp_path / "unlabelled", tmp_path / "m"),
        "no folder of images": lambda: vision.learn(classifier, photos / "flat", tmp_path / "m"),
        "but 3 classes are named": lambda: vision.remember(own, photos / "old", classes=ALL),
        "write an orthokeep": lambda: vision.remember(
            ends_in_softmax, photos / "flat", transform=PREPARE
        ),
    }.items():
        with pytest.raises(InputError, match=message):
            call()


def test_version_1_files_open(photos, tmp_path):
    memory = orthokeep.load(STORED / "classes-v1.safetensors")
    assert memory.classes == ("bar", "disc")
    vision.learn(STORED / "classifier-v1.safetensors", photos / "new", tmp_path / "new")
    assert vision.evaluate(tmp_path / "new", photos / "all")["f1"] > 0.9

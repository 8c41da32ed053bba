from itertools import islice

import pytest
import timm
import torch
from PIL import Image, ImageDraw
from torchvision.transforms.functional import pil_to_tensor

from orthokeep import InputError
from orthokeep.vision.data import DataSet, Sample
from orthokeep.vision.learning.training import basic
from orthokeep.vision.learning.training.pipeline import fitting_image_size
from orthokeep.vision.models.inference.features import FeatureCache
from orthokeep.vision.models.inference.views import canvas_for, view_of
from orthokeep.vision.models.own.backbones import make_backbone
from orthokeep.vision.models.own.basic import BasicDetector
from orthokeep.vision.models.own.basic_head import owners_of


def detector_on(backbone, classes=("bar", "cross", "disc"), size=96):
    return BasicDetector(make_backbone(backbone, download=False), classes, size)


@pytest.mark.parametrize("backbone", ["resnet18", "mobilenetv3_small_050", "vgg11-quarter", "tiny"])
def test_every_object_has_a_cell_whatever_its_size_and_shape(backbone):
    detector = detector_on(backbone)
    cells = detector.locator(detector.backbone(torch.rand(1, 3, 96, 320)))
    assert cells.outputs.shape == (1, 12 * 40 + 6 * 20 + 3 * 10, 5)
    for box in [(7, 7, 9, 9), (0, 0, 320, 96), (3, 46, 300, 50), (100, 20, 140, 70)]:
        assert (owners_of(cells, torch.tensor([box]).float()) == 0).any()


@pytest.mark.parametrize("name", ["no-such-net", "hf-hub:someone/net", "test_vit"])
def test_an_unusable_backbone_is_refused(name):
    with pytest.raises(InputError, match=name):
        make_backbone(name, download=False)


def test_a_failed_download_is_one_clear_error(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(InputError, match="'resnet18' cannot be loaded: no network"):
        make_backbone("resnet18", download=True)


@pytest.mark.parametrize("classes", [["a"], ["a", "b", "c"]])
def test_a_new_class_wins_nowhere(classes):
    detector = detector_on("tiny", classes)
    inputs = 5 * torch.randn(50, detector.classifier.in_features)
    before = detector.classifier(inputs).softmax(1)
    detector.add_classes(["new"])
    torch.testing.assert_close(
        detector.classifier(inputs).softmax(1)[:, :-1], before, atol=0.02, rtol=0
    )


@pytest.mark.parametrize("size", [(300, 100), (90, 410)])
def test_boxes_follow_the_pixels_in_every_view(tmp_path, size):
    image = Image.new("RGB", size)
    ImageDraw.Draw(image).rectangle((20, 30, 69, 89), "red")
    image.save(tmp_path / "a.png")
    sample = Sample(tmp_path / "a.png", size, ("bar",), ((20, 30, 70, 90),))
    detector = detector_on("tiny", size=200)
    canvas = canvas_for([size], detector)
    views = [view_of(detector, sample, number, canvas) for number in range(13)]
    views = [view for view in views if view.labels(detector.classes)]
    assert len(views) > 9
    for view in views:
        pixels = pil_to_tensor(view.picture())
        ys, xs = (pixels[0].int() - pixels[1] > 100).nonzero().T
        drawn = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float()
        torch.testing.assert_close(
            torch.tensor(view.labels(detector.classes).boxes[0]), drawn, atol=1.1, rtol=0
        )


def test_a_full_cache_changes_nothing_but_the_time(scenes, monkeypatch):
    detector, samples = detector_on("tiny"), DataSet(scenes).training()[:12]
    monkeypatch.setattr(basic, "CACHE_BYTES", 100_000)
    small = [*islice(basic.batches(detector, samples, 0), 6)]
    monkeypatch.setattr(basic, "FeatureCache", lambda _: FeatureCache())
    torch.testing.assert_close(small, [*islice(basic.batches(detector, samples, 0), 6)])


@pytest.mark.parametrize(("side", "expected"), [(900, 320), (64, 512), (5, 640)])
def test_the_image_size_follows_the_objects(side, expected):
    assert (
        fitting_image_size([Sample(None, (2000, 1000), ("a",), ((0, 0, side, side),))]) == expected
    )

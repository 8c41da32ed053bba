"""The parts of the tuned detector, and its training pictures."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scenes import write_scenes
from torchvision.ops import box_iou

from orthokeep import InputError, vision
from orthokeep.io import tensorfile
from orthokeep.vision.data import DataSet, Sample
from orthokeep.vision.learning.training.mosaics import Mosaics
from orthokeep.vision.learning.training.orientation import uprightness
from orthokeep.vision.learning.training.pipeline import Recipe
from orthokeep.vision.learning.training.tuning import steps_for
from orthokeep.vision.models.cells import STRIDES
from orthokeep.vision.models.inference.detection import detect_sample
from orthokeep.vision.models.own.backbones import make_backbone
from orthokeep.vision.models.own.detector import TunedDetector
from orthokeep.vision.models.own.embedding import EmbeddingBackbone
from orthokeep.vision.models.own.losses import assigned
from orthokeep.vision.models.pytorch.geometry import (
    best_of_their_class,
    distinct,
    grid_of,
    overlap,
)
from orthokeep.vision.models.pytorch.tensors import Targets

GRID = grid_of([torch.zeros(96 // stride, 320 // stride) for stride in STRIDES])


def random_boxes(count):
    corners = 60 * torch.rand(count, 2)
    return torch.cat([corners, corners + 20 + 20 * torch.rand(count, 2)], 1)


def test_overlap_is_torchvisions():
    first, second = random_boxes(7), random_boxes(5)
    torch.testing.assert_close(overlap(first[:, None], second), box_iou(first, second))


@pytest.mark.parametrize("box", [(7, 7, 9, 9), (0, 0, 320, 96), (3, 46, 300, 50)])
def test_every_object_gets_cells_and_an_empty_image_none(box):
    boxes = torch.cat([GRID.centres - 12, GRID.centres + 12], 1).expand(2, -1, -1)
    wanted = torch.tensor([box]).float()
    truth = [Targets(wanted, torch.tensor([1])), Targets(wanted[:0], torch.tensor([]).long())]
    quality, theirs, classes = assigned(
        boxes, torch.full((2, len(GRID.strides), 2), 0.5), GRID, truth
    )
    taken = quality[0] > 0
    assert 0 < taken.sum() <= 10
    assert (theirs[0, taken] == wanted).all()
    assert (classes[0, taken] == 1).all()
    assert not quality[1].any()


def test_a_box_inside_another_stays_only_if_it_is_of_another_class():
    boxes = torch.tensor([[0, 0, 10, 20], [0, 4, 10, 16], [0, 0, 10, 19]]).float()
    scores = torch.tensor([0.9, 0.8, 0.9])
    kept = best_of_their_class(boxes, torch.tensor([0, 1, 2]), scores)
    assert kept.tolist() == [True, True, False]
    assert best_of_their_class(boxes, torch.zeros(3), scores).tolist() == [True, False, False]


def test_a_fixed_number_of_boxes_holds_the_same_real_ones():
    boxes, scores = random_boxes(60), torch.rand(60) - 0.3
    *padded, real = distinct(boxes, scores, 100, 80, fixed=True)
    *free, _ = distinct(boxes, scores, 100, 80, fixed=False)
    assert 1 < real.sum() < (scores > 0).sum() < len(real) == 80
    torch.testing.assert_close([part[real] for part in padded], free)


def test_the_embedding_backbone_is_timms_transformer_on_a_smaller_image():
    describer = EmbeddingBackbone("test_vit", 96, 24, download=False).eval()
    images = torch.rand(2, 3, 96, 96)
    small = torch.nn.functional.interpolate(images, (64, 64), mode="bilinear")
    tokens = describer.net.forward_features((small - describer.mean) / describer.std)
    wanted = tokens[:, 1:].transpose(1, 2).unflatten(2, (4, 4))
    wanted = torch.nn.functional.interpolate(wanted, (6, 6), mode="bilinear")
    torch.testing.assert_close(describer(images)[-1], wanted, atol=1e-4, rtol=1e-4)
    assert describer(images[:, :, :32])[0].shape == (2, 64, 2, 6)


@pytest.mark.parametrize("name", ["no-such-net", "resnet18", "vit_small_patch14_reg4_dinov2"])
def test_an_unusable_describer_is_refused(name):
    with pytest.raises(InputError, match=f"embedding backbone '{name}' is not none"):
        EmbeddingBackbone(name, 96, 24, download=False)


def test_a_basic_detector_refuses_the_tuned_ones_options(run, scenes, tmp_path):
    status, _, err = run(
        "train", scenes, "--backbone", "tiny", "--overhead", "--out", tmp_path / "m"
    )
    assert (status, "the backbone tiny takes no describer" in err) == (2, True)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3_small_050", "convnext_atto"])
def test_the_layers_that_tuning_leaves_alone_are_a_small_part(name):
    backbone = make_backbone(name, download=False)
    first = torch.nn.ModuleList(backbone.first_layers())
    sizes = [sum(one.numel() for one in part.parameters()) for part in (first, backbone)]
    assert 0 < sizes[0] < sizes[1] / 20


@pytest.mark.parametrize("size", [(300, 100), (90, 410)])
@pytest.mark.parametrize("overhead", [False, True])
def test_boxes_follow_the_pixels_in_every_mosaic(tmp_path, size, overhead):
    image = Image.new("RGB", size)
    ImageDraw.Draw(image).rectangle((20, 30, 69, 89), "red")
    image.save(tmp_path / "a.png")
    sample = Sample(tmp_path / "a.png", size, ("bar",), ((20, 30, 70, 90),))
    detector = TunedDetector(make_backbone("small", download=False), ["bar"], 200)
    detector.overhead = overhead
    mosaic_source, count = Mosaics(detector, [sample], seed=0), 0
    for mosaics in (False, True):
        for picture, (boxes, _) in zip(*mosaic_source.batch(20, mosaics=mosaics), strict=True):
            red = picture[0] - picture[1] > 0.15
            for x0, y0, x1, y1 in boxes.round().long().tolist():
                assert red[y0 + 1 : y1 - 1, x0 + 1 : x1 - 1].all()
                count += 1
            if len(boxes) and not mosaics:
                ys, xs = red.nonzero().T
                drawn = torch.stack([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]).float()
                torch.testing.assert_close(boxes[0], drawn, atol=1.6, rtol=0)
    assert count > 30


def test_objects_that_all_point_one_way_are_upright(tmp_path):
    def samples(ways):
        for index, way in enumerate(ways):
            image = Image.new("RGB", (96, 96))
            ImageDraw.Draw(image).polygon(
                [(8, 48 + 40 * way), (88, 48 + 40 * way), (48, 48)], "red"
            )
            image.save(path := tmp_path / f"{index}.png")
            yield Sample(path, image.size, ("cone",), ((8, 8, 88, 88),))

    backbone = make_backbone("test_resnet", download=False)
    assert uprightness(backbone, [*samples([1] * 8)]) > 0.9
    assert uprightness(backbone, [*samples([1, -1] * 4)]) < 0


def test_the_steps_grow_with_the_images_and_shrink_with_their_size():
    usual = steps_for(500, (320, 256), quick=False)
    assert steps_for(2000, (320, 256), quick=False) == 2 * usual
    assert steps_for(500, (640, 256), quick=False) == usual / 2
    assert steps_for(500, (320, 256), quick=True) == usual / 5


def test_saving_changes_no_detection(scenes, tmp_path):
    detector = TunedDetector(make_backbone("small", download=False), ["bar"], 96)
    detector.correction.bias.data += 4
    detector.freeze()
    vision.load_model(detector).save(tmp_path / "model")
    sample = DataSet(scenes).testing()[0]
    before = detect_sample(detector, sample)
    assert len(before.boxes)
    after = detect_sample(vision.load_model(tmp_path / "model").adapter, sample)
    torch.testing.assert_close(vars(after), vars(before), atol=0, rtol=0)


def test_a_header_that_does_not_fit_the_dense_head_is_refused(taught, tmp_path):
    section = tensorfile.read(taught, "detector", 3)
    for added in (0, 3):
        header = {**section.header, "added": added}
        tensorfile.write(
            tmp_path / "m", {"detector": tensorfile.Section(3, header, section.tensors)}
        )
        with pytest.raises(InputError, match="m: damaged"):
            vision.load_model(tmp_path / "m")


def test_the_smallest_input_trains_and_learns(offline, tmp_path, monkeypatch):
    monkeypatch.setattr("orthokeep.vision.learning.training.tuning._LEAST_STEPS", 10)
    write_scenes(tmp_path / "data", 9, seed=0)
    options = {"backbone": "small", "describer": "test_vit", "image_size": 32, "quick": True}
    vision.train(tmp_path / "data", tmp_path / "model", exclude=["cross"], **options)
    learned = vision.learn(tmp_path / "model", tmp_path / "data", tmp_path / "new", limit=2)
    assert learned["new_classes"] == ["cross"]


def test_each_box_has_one_class(base_model, scenes):
    found = vision.load_model(base_model)(DataSet(scenes).testing()[0].image, threshold=0)
    assert len(np.unique(found.boxes, axis=0)) == len(found) > 0


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(("image_size", "stride"), [(96, 24), (320, 29)])
def test_only_large_objects_get_coarse_patches(scenes, image_size, stride):
    recipe = Recipe("small", image_size, 0, torch.device("cpu"), describer="test_vit")
    assert recipe.untrained(DataSet(scenes).training()).describer.patch_stride == stride

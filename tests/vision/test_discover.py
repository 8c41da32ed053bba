import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from PIL import Image

from orthokeep import InputError, vision
from orthokeep.core.memory.statistics import RunningStatistics
from orthokeep.vision.data import DataSet, Sample
from orthokeep.vision.data.boxes import Detections, overlaps
from orthokeep.vision.data.images import images_in, open_image
from orthokeep.vision.data.scaling import PADDING
from orthokeep.vision.data.video import writing
from orthokeep.vision.discovery.groups import discovery_in
from orthokeep.vision.discovery.proposals import FrameProposals
from orthokeep.vision.discovery.search import Metric
from orthokeep.vision.models.inference.views import View

BOXES = np.array([[10 + 20 * n, 10, 25 + 20 * n, 30] for n in range(4)], np.float32)
NONE = Detections(BOXES[:0], np.zeros(0, int), np.zeros(0))


@pytest.mark.parametrize("new", ["nothing", "a class", "one item again and again"])
def test_only_a_group_of_different_objects_is_new(new):
    rng = np.random.default_rng(0)
    means, running = 0.5 * rng.normal(size=(3, 200)), RunningStatistics(2, 200)
    running.add(means[old := rng.integers(2, size=3000)] + rng.normal(size=(3000, 200)), old)
    item, proposals = means[2] + rng.normal(size=200), {}
    for frame in range(150):
        features = means[rng.integers(2, size=4)] + rng.normal(size=(4, 200))
        if new != "nothing" and frame % 2:
            features[0] = means[2] + rng.normal(size=200) if new == "a class" else item
        proposals[frame] = FrameProposals((100, 50), BOXES, np.zeros(4, np.float32), features, NONE)
    found = discovery_in(proposals, running.statistics())
    assert found.new == (new == "a class")
    if found.new:
        members = found.groups[0].objects
        assert len(members) > 60
        assert all(one.frame % 2 and one.box[0] == 10 for one in members[:40])


def test_a_group_shows_an_object_once_and_not_its_parts():
    rng = np.random.default_rng(0)
    means, running = 0.5 * rng.normal(size=(2, 200)), RunningStatistics(1, 200)
    running.add(means[0] + rng.normal(size=(3000, 200)), np.zeros(3000, int))
    boxes, odds = np.vstack([BOXES, [12, 12, 20, 20]]), np.array([0, 0, 0, 0, 1], np.float32)
    features = means[[1, 0, 0, 0, 1]] + rng.normal(size=(60, 5, 200))
    proposals = {
        n: FrameProposals((100, 50), boxes, odds, own, NONE) for n, own in enumerate(features)
    }
    members = discovery_in(proposals, running.statistics()).groups[0].objects
    assert len({one.frame for one in members}) == len(members) > 50
    assert sum(one.box[0] == 10 for one in members) > 50


def test_the_likeness_is_ridge_regression_on_whitened_features():
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(400, 6)) @ rng.normal(size=(6, 6))).astype(np.float32)
    metric = Metric.of([FrameProposals((9, 9), None, None, features, NONE)])
    found = metric.likeness(features[:3], features[3:8])(features)[:, 0]
    points = (features - features.mean(0)).astype(float) @ np.linalg.cholesky(metric.precision)
    weight = np.linalg.solve(points[:8].T @ points[:8] + np.eye(6), points[:3].sum(0))
    np.testing.assert_allclose(found, points @ weight / (points[:3] @ weight).mean(), atol=1e-3)


def test_a_crowd_is_painted_over_but_a_label_within_it_is_not(tmp_path):
    Image.new("RGB", (40, 20), "red").save(path := tmp_path / "a.png")
    sample = Sample(path, (40, 20), ("can",), ((0, 0, 10, 20),), crowds=(("can", (0, 0, 30, 20)),))
    picture = View(sample, 40, (40, 20)).without_crowds().picture()
    assert [picture.getpixel((x, 9))[1] for x in (5, 20, 35)] == [0, PADDING, 0]


def test_one_example_gives_sheets_and_data_sets_that_open(run, base_model, belt_frames, tmp_path):
    truth = json.loads((belt_frames.parent / "truth.json").read_text())
    image, box = next((n, box) for n, own in truth.items() for name, box in own if name == "pea")
    like, out = f"{image}:{','.join(map(str, box))}", tmp_path / "out"
    status, printed, _ = run(
        "discover", base_model, belt_frames, "--out", out, "--like", like, "--json"
    )
    assert status == 0
    (group,) = json.loads(printed)["groups"]
    on_peas = [  # How much of a pea so small a network boxes varies with its training.
        overlaps(one["box"], own, of_first=True).item() > 0.5
        for one in group["objects"][:20]
        for name, own in truth[one["image"]]
        if name == "pea"
    ]
    assert sum(on_peas) >= 12  # Chance gives under 7.
    assert Image.open(out / "group-1.jpg").width > 1000

    samples = {one.image.name: one for one in DataSet(out / "coco.zip").training()}
    assert {name for one in samples.values() for name in one.names} == {"bar", "disc", "group-1"}
    tasks = json.loads((out / "label-studio.json").read_text())
    accepted = [{"data": one["data"], "annotations": one["predictions"]} for one in tasks]
    (out / "label-studio.json").write_text(json.dumps(accepted))
    for one in DataSet(out / "label-studio.json").training():
        same = samples.pop(one.image.name)
        assert one.names == same.names
        np.testing.assert_allclose(one.boxes, same.boxes, atol=0.01)
    assert not samples
    assert len(ET.parse(out / "label-studio.xml").findall(".//Label")) == 3


def test_a_video_is_read_without_its_still_frames(learnable, belt_frames, tmp_path):
    with writing(video := tmp_path / "belt.mp4") as write:
        for number, path in enumerate(path for path in images_in(belt_frames) for _ in range(2)):
            write(number / 10, open_image(path))
    found = vision.discover(learnable, video, tmp_path / "out")
    assert 60 <= found["images"] < 100
    assert found["groups"][0]["objects"][0].keys() == {"image", "frame", "box"}


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ("0.png", "takes IMAGE:x0"),
        ("0.png:50,9,20,30", "the box has no area"),
        ("x.png:1,1,9,9", "no such"),
    ],
)
def test_a_bad_example_and_a_used_folder_are_refused(
    base_model, belt_frames, tmp_path, like, message
):
    with pytest.raises(InputError, match=message):
        vision.discover(base_model, belt_frames, tmp_path / "out", like=like)
    with pytest.raises(InputError, match="not an empty folder"):
        vision.discover(base_model, belt_frames, belt_frames)

"""A lesson's review: how well it taught, what it harmed, its doubts, and the two reports."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scenes import draw_scene, relabelled, voc_xml, write_scenes

from orthokeep import vision
from orthokeep.vision.data import DataSet, Sample
from orthokeep.vision.data.boxes import Detections, as_boxes
from orthokeep.vision.learning.folds import Folds
from orthokeep.vision.learning.lesson import teach
from orthokeep.vision.learning.stepped.learner import SteppedLearner
from orthokeep.vision.review.quality import distinct_items, own_threshold, quality_of
from orthokeep.vision.scoring import Scorer

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")
BOX = (0, 0, 10, 10)


def doubted(result):
    return {doubt["class"]: doubt["text"] for doubt in result["doubts"]}


def test_a_fold_is_a_block_of_each_classes_frames():
    names = ["a"] * 12 + ["b"] * 3
    samples = [Sample(Path(f"f{n}.jpg"), (9, 9), (name,), (BOX,)) for n, name in enumerate(names)]
    folds = Folds(random.sample(samples, len(samples)))
    assert [folds.of(one) for one in samples] == [0] * 4 + [1] * 4 + [2] * 4 + [0, 1, 2]


def test_a_sound_lesson_is_judged_about_right_and_raises_no_doubt(
    run, base_model, scenes, tmp_path
):
    options = "--containing", "cross", "--limit", 24, "--json"
    result = json.loads(run("learn", base_model, scenes, "--out", tmp_path / "new", *options)[1])
    quality, test = result["quality"]["cross"], vision.evaluate(tmp_path / "new", scenes)
    assert (result["doubts"], quality["objects"]) == ([], 48)
    assert quality["low"] < quality["f1"] <= quality["high"]
    assert quality["f1"] == pytest.approx(test["classes"]["cross"]["f1"], abs=0.25)


def test_a_stepping_model_is_scored_on_images_before_it_learns_them(
    basic, beside_a_cross, monkeypatch
):
    events, see, result = [], SteppedLearner.see, SteppedLearner.result

    def seeing(self, image):
        finite = see(self, image)
        events.append(image.pseudo_labelled.image)
        return finite

    monkeypatch.setattr(SteppedLearner, "see", seeing)
    monkeypatch.setattr(SteppedLearner, "result", lambda s: events.append(0) or result(s))
    images = random.sample(DataSet(beside_a_cross).training()[:9], 9)
    lesson = teach(vision.load_model(basic), images, ["bar", "disc"], reviewed=True)
    held_out = [kept.sample.image for kept, _ in lesson.held_out()]
    assert events[6:10] == [0, *held_out]
    assert sorted(one.stem for one in held_out) == ["6", "7", "8"]


def scorer_of(right, wrong=()):
    """An object in each image, which is found with a score of `right`. The others are false."""
    samples = [Sample(None, (99, 99), ("a",), (BOX,))] * len(right)
    found = [Detections(as_boxes(BOX), np.zeros(1, int), np.float32([score])) for score in right]
    samples += [Sample(None, (99, 99), (), ())] * len(wrong)
    return Scorer(
        ["a"],
        samples,
        found
        + [Detections(as_boxes(BOX), np.zeros(1, int), np.float32([score])) for score in wrong],
    )


def test_the_range_narrows_with_more_objects_and_widens_where_blocks_differ():
    def width(scores):
        quality = quality_of("a", scorer_of(scores), scorer_of(scores), 0.5, items=len(scores))
        assert 0.63 < quality["f1"] < 2 / 3
        assert not quality["more_labels_help"]
        return quality["high"] - quality["low"]

    assert width([0.9, 0.1] * 60) < min(width([0.9, 0.1] * 6), width([0.9] * 60 + [0.1] * 60)) / 1.5
    assert quality_of("a", scorer_of([0.9] * 2), scorer_of([0.9] * 2), 0.5, 2) is None
    assert quality_of("a", scorer_of([0.9, 0.1] * 9), scorer_of([0.9]), 0.5, 18)["more_labels_help"]


def test_an_item_that_recurs_counts_once(tmp_path):
    samples = []
    for index in range(30):
        Image.new("RGB", (20, 20), ["red", "blue", "white"][index % 3]).save(
            path := tmp_path / f"{index}.png"
        )
        samples.append(Sample(path, (20, 20), ("a",), (BOX,)))
    assert distinct_items(samples, ["a", "b"]) == {"a": pytest.approx(3), "b": 0}
    perfect = scorer_of([0.9] * 30)
    varied, recurring = (quality_of("a", perfect, perfect, 0.5, items) for items in (30, 3))
    assert recurring["low"] < 0.4 < 0.75 < varied["low"]
    assert recurring["f1"] < varied["f1"] - 0.15


def test_a_class_gets_its_own_threshold_only_where_that_helps():
    assert 0.2 < own_threshold("a", scorer_of([0.4] * 30, [0.2] * 30), 0.5) < 0.4
    assert 0.6 < own_threshold("a", scorer_of([0.9] * 30, [0.6] * 30), 0.5) < 0.9
    assert own_threshold("a", scorer_of([0.9] * 29 + [0.4], [0.2] * 30), 0.5) is None


def test_an_old_class_under_another_name_is_doubted(base_model, tmp_path):
    data = relabelled(tmp_path / "data", 20, "disc", "ball")
    result = vision.learn(base_model, data, tmp_path / "new", force=True)
    assert "under another name" in doubted(result)["disc"]


def test_labels_that_contradict_the_model_name_both_classes(base_model, tmp_path):
    data = relabelled(tmp_path / "data", 10, "disc", "bar")
    result = vision.learn(base_model, data, tmp_path / "new", force=True)
    assert "labelled bar look like disc to the model" in doubted(result)["disc"]
    assert "bar" in doubted(result)


@pytest.mark.parametrize(
    ("picture", "boxes", "message"),
    [
        (
            lambda rng: Image.new("RGB", (96, 64)),
            [(9, 9, 40, 40)],
            "Blank images labelled with x: 6",
        ),
        (lambda rng: draw_scene(["disc", "film"], rng)[0], [(62, 9, 85, 40)], "on a blank part"),
        (
            lambda rng: draw_scene(["cross", "cross"], rng)[0].resize((8192, 128)),
            [(100, 10, 200, 110)],
            "too small to learn",
        ),
    ],
    ids=["blank", "on nothing", "strips"],
)
def test_pictures_that_teach_nothing_raise_a_doubt(base_model, tmp_path, picture, boxes, message):
    (data := tmp_path / "data").mkdir()
    for index in range(6):
        (image := picture(random.Random(index))).save(data / f"{index}.png")
        (data / f"{index}.xml").write_text(voc_xml([("x", box) for box in boxes], image.size))
    assert message in doubted(vision.learn(base_model, data, tmp_path / "new"))["x"]


def test_boxes_at_random_on_a_rough_ground_raise_a_doubt(base_model, tmp_path):
    (data := tmp_path / "data").mkdir()
    rng = np.random.default_rng(0)
    for index in range(12):
        Image.fromarray(rng.integers(20, 60, (64, 96, 3), np.uint8)).save(data / f"{index}.png")
        x, y = rng.integers(0, 50, 2).tolist()
        (data / f"{index}.xml").write_text(voc_xml([("x", (x, y, x + 12, y + 12))], (96, 64)))
    assert "Are they on objects" in doubted(vision.learn(base_model, data, tmp_path / "new"))["x"]


def test_the_reports_stand_alone_and_keep_names_as_text(run, base_model, tmp_path):
    name, data = "<b>$x$ 缶</b>", tmp_path / "data"
    write_scenes(data, 10, seed=4)
    for label in data.glob("*.xml"):
        label.write_text(label.read_text().replace(">cross<", ">&lt;b>$x$ 缶&lt;/b><"), "utf-8")
    shutil.copy(data / "scene0.png", data / "scene1.png")  # so that something goes wrong
    model, pages = tmp_path / "new", [tmp_path / "lesson.html", tmp_path / "scores.html"]
    assert run("learn", base_model, data, "--out", model, "--report", pages[0])[0] == 0
    assert run("evaluate", model, data, "--report", pages[1])[0] == 0
    lesson, scores = (page.read_text("utf-8") for page in pages)
    for page in (lesson, scores):
        assert name not in page
        assert "&lt;b&gt;$x$ 缶&lt;/b&gt;" in page
        assert "scene1.png" in page
        assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert "What was filled in" in lesson
    assert scores.count("image/svg+xml") == 2
    assert "choose another place" in run("evaluate", model, data, "--report", model)[2]

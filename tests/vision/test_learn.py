"""`learn` on a frozen backbone: partial labels, corrections, class statistics and the guard."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scenes import draw_scene, voc_xml, write_beside_a_cross, write_scenes

import orthokeep
from orthokeep import InputError, vision
from orthokeep.core.memory.memory import statistics_in
from orthokeep.io import tensorfile
from orthokeep.study.comparison.methods import make_method
from orthokeep.study.comparison.runs import learn_all
from orthokeep.study.comparison.task import Task
from orthokeep.vision.data import DataSet, Sample
from orthokeep.vision.data.boxes import Detections
from orthokeep.vision.learning.folds import Folds
from orthokeep.vision.learning.targets.new_images import NewImages, choose_stream
from orthokeep.vision.learning.targets.pseudo_labels import unlabelled_classes, with_detections
from orthokeep.vision.models.inference.features import FeatureCache, view_features
from orthokeep.vision.models.inference.views import view_of
from orthokeep.vision.models.model import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated", "ignore:.*skipped images")
CPU = torch.device("cpu")


def beside_a_button(folder, count, seed):
    """A labelled disc or bar next to a yellow button, which is of no interest but as round."""
    folder.mkdir()
    rng = random.Random(seed)
    for index in range(count):
        image, (kept, (_, box)) = draw_scene([("disc", "bar")[index % 2], "disc"], rng)
        ImageDraw.Draw(image).ellipse(box, (255, 255, 60))
        image.save(folder / f"{index}.png")
        (folder / f"{index}.xml").write_text(voc_xml([kept], image.size))
    return folder


def f1_by_class(model, data):
    return {name: s["f1"] for name, s in vision.evaluate(model, data)["classes"].items()}


@pytest.mark.parametrize(
    ("named", "labels", "expected"),
    [
        ("N", "auto", "abc"),
        ("abN", "auto", "c"),
        ("abcN", "auto", ""),
        ("a", "auto", "bc"),
        ("ab", "auto", "c"),
        ("", "auto", "abc"),
        ("N", "all", ""),
        ("aN", "new", "abc"),
        ("ab", "new", "c"),
    ],
)
def test_which_classes_count_as_unlabelled(named, labels, expected):
    assert unlabelled_classes(list("abc"), list(named), labels) == list(expected)


def test_filling_in_leaves_out_labelled_objects_their_parts_and_labelled_classes():
    sample = Sample(None, (200, 200), ("new",), ((10, 10, 50, 50),))
    boxes = [[12, 12, 54, 52], [20, 20, 30, 30], [0, 0, 120, 120], [150, 150, 190, 190]]
    found = Detections(np.array(boxes, "f"), np.array([0, 0, 0, 1]), np.ones(4))
    result = with_detections(sample, found, ["a", "b"], ["a"])
    assert (result.names, result.boxes[1:]) == (("new", "a"), ((0, 0, 120, 120),))


@pytest.mark.parametrize("model", ["base_model", "first_release", "basic"])
def test_only_the_new_class_needs_labels(run, request, model, scenes, tmp_path):
    base = request.getfixturevalue(model)
    data = write_beside_a_cross(tmp_path / "data", 60)
    status, out, _ = run("learn", base, data, "--out", tmp_path / "new")
    assert status == 0
    counts = re.search(r"filled in by the model: bar (\d+), disc (\d+)", out).groups()
    assert all(int(count) >= 22 for count in counts)
    before, after = (f1_by_class(one, scenes) for one in (base, tmp_path / "new"))
    assert after["cross"] > 0.8
    if model == "base_model":
        # It may take a cross's arm for a bar, which no label here contradicts.
        assert all(after[name] > min(before[name], 0.9) - 0.1 for name in ("bar", "disc"))
    else:
        assert all(int(count) <= 38 for count in counts)
        assert min(after.values()) > 0.8


def test_false_detections_are_unlearned_and_not_filled_back_in(colour_blind, tmp_path):
    def false_detections(model):
        counts = vision.evaluate(model, held_out)["confusion"]["counts"]
        return sum(counts[-1])

    held_out = beside_a_button(tmp_path / "test", 40, seed=1)
    data = beside_a_button(tmp_path / "data", 40, seed=0)
    assert vision.learn(colour_blind, data, tmp_path / "new")["filled"] == {}
    assert false_detections(tmp_path / "new") < false_detections(colour_blind) / 2
    before, after = (
        vision.evaluate(path, held_out)["f1"] for path in (colour_blind, tmp_path / "new")
    )
    assert after > before


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ([], "has no box, so there is nothing to learn.*--absent.*--labels all"),
        (["--absent", "disc"], "finds no disc in these photos"),
        (["--labels", "all"], "finds no bar, disc in these photos"),
        (["--absent", "dics"], "no class 'dics', only bar, disc"),
        (["--image-size", 64], "only the image size of a YOLO"),
    ],
)
def test_a_lesson_that_can_change_nothing_is_refused(options, said, base_model, run, tmp_path):
    Image.new("RGB", (96, 64), (40, 40, 40)).save(tmp_path / "a.png")
    (tmp_path / "a.xml").write_text(voc_xml([], (96, 64)))
    status, _, error = run("learn", base_model, tmp_path, *options, "--out", tmp_path / "new")
    assert (status, (tmp_path / "new").exists()) == (2, False)
    assert re.search(said, error)


@pytest.mark.parametrize("form", ["photos", "subfolders", "a list of classes", "empty labels"])
def test_photos_of_an_absent_class_need_no_labels(form, base_model, scenes, tmp_path, recwarn):
    (folder := tmp_path / ("" if form == "photos" else "images")).mkdir(exist_ok=True)
    for index in range(3):
        shutil.copy(scenes / "train" / f"scene{index}.png", folder)
    if form in ("a list of classes", "empty labels"):
        (tmp_path / "classes.txt").write_text("disc\n")
    for index in range(3 * (form == "empty labels")):
        (folder / f"scene{index}.txt").touch()
    images = NewImages.read(vision.load_model(base_model).adapter, tmp_path, absent=["disc"])
    assert (len(images.samples), images.unlabelled, recwarn.list) == (3, ["bar"], [])


def test_an_absent_class_may_have_no_box(base_model, scenes, tmp_path):
    with pytest.raises(InputError, match="has boxes of 'disc', which is said to be absent"):
        vision.learn(base_model, scenes, tmp_path / "new", absent="disc")


def test_the_check_refuses_and_writes_nothing(run, base_model, scenes, tmp_path):
    """The old classes under new names take about half of their objects, on any processor."""
    write_scenes(data := tmp_path / "data", 24, seed=5)
    for label in data.glob("*.xml"):
        label.write_text(label.read_text().replace(">disc<", ">ball<").replace(">bar<", ">brick<"))
    new = Path(shutil.copy(base_model, tmp_path))
    status, out, err = run("learn", base_model, data, "--check", scenes, "--out", new)
    assert (status, out, new.read_bytes()) == (3, "", base_model.read_bytes())
    assert "the old classes' F1 would fall from" in err
    harmed = vision.learn(base_model, data, new, check=scenes, max_forgetting=1)["check"]
    assert harmed["after"] < harmed["before"] - 0.1


def test_statistics_last_through_lessons_and_stay_within_the_budget(base_model, scenes, tmp_path):
    path = tmp_path / "model"
    vision.remember(base_model, scenes, path, budget="800kB")
    for _ in range(2):
        vision.learn(path, scenes, path, containing="cross", limit=5)
    memory, about = orthokeep.load(path), vision.inspect(path)
    assert statistics_in(memory).counts[2] == pytest.approx(20, abs=1)
    assert about["budget"] == 800_000
    assert about["memory_bytes"] == sum(about["layers"].values()) == memory.nbytes
    memory.save(tmp_path / "memory")
    assert (tmp_path / "memory").stat().st_size <= 800_000
    assert orthokeep.load(tmp_path / "memory").nbytes == memory.nbytes


def test_old_photos_join_the_class_statistics(base_model, scenes, beside_a_cross, tmp_path):
    (tmp_path / "old").mkdir()
    for sample in DataSet(scenes).training()[:20:2]:
        shutil.copy(sample.image, tmp_path / "old")
    counts = []
    for old in (None, tmp_path / "old"):
        vision.learn(base_model, beside_a_cross, tmp_path / "new", limit=1, old=old)
        counts.append(float(statistics_in(orthokeep.load(tmp_path / "new")).counts.sum()))
    assert counts[1] - counts[0] == pytest.approx(20, abs=8)


def test_the_papers_methods_keep_no_statistics_and_say_so(base_model, scenes, tmp_path):
    with pytest.warns(UserWarning, match="a fisher memory has no class statistics"):
        vision.remember(base_model, scenes / "test", tmp_path / "model", method="fisher")
    with pytest.warns(UserWarning, match="no class statistics, so this lesson takes steps"):
        result = vision.learn(tmp_path / "model", scenes, tmp_path / "model", limit=4, force=True)
    assert result["method"] == "fisher"


@pytest.mark.usefixtures("offline")
def test_the_default_detector_trains_with_one_of_the_papers_methods(tmp_path, monkeypatch):
    monkeypatch.setattr("orthokeep.vision.learning.training.tuning.steps_for", lambda *_, **__: 2)
    write_scenes(tmp_path / "data", 16, seed=0)
    with pytest.warns(UserWarning, match="a fisher memory has no class statistics"):
        vision.train(tmp_path / "data", tmp_path / "model", backbone="small", method="fisher")
    assert vision.inspect(tmp_path / "model")["method"] == "fisher"


def test_a_comparisons_default_is_what_learn_does(base_model, scenes, tmp_path):
    stream = choose_stream(DataSet(scenes).training(), "cross", 6, seed=0)
    task = Task("cross", [], Folds(stream).one_after_another(stream), [], [])
    learner = make_method("auto", Model.load(base_model, CPU), task, 0, tmp_path).learner({})
    learn_all(learner, task, "")
    vision.learn(base_model, scenes, tmp_path / "new", containing="cross", limit=6)
    learned = Model.load(tmp_path / "new", CPU).adapter
    torch.testing.assert_close(learner.adapter.state_dict(), learned.state_dict())


@pytest.mark.parametrize("bfloat16", [False, True])
def test_cached_features_equal_fresh_ones_whatever_the_labels(
    base_model, scenes, bfloat16, monkeypatch
):
    detector, sample = Model.load(base_model, CPU).adapter, DataSet(scenes).training()[0]
    views = [view_of(detector, sample, number) for number in range(3)]
    fresh, computed = view_features(detector, views), []
    detector.backbone.register_forward_hook(lambda _, images, __: computed.append(len(images[0])))
    with FeatureCache(), torch.autocast("cpu", enabled=bfloat16):
        view_features(detector, [view_of(detector, Sample(sample.image, sample.size, (), ()))])
        view_features(detector, views)
        kept = view_features(detector, views)
    assert computed == [1, 2]
    torch.testing.assert_close(kept, fresh, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("key", ["counts", "basis", "means"])
def test_damaged_statistics_are_refused(base_model, tmp_path, key):
    sections = {n: tensorfile.read(base_model, n, 3) for n in ("detector", "memory", "statistics")}
    tensors = sections["statistics"].tensors
    tensors[key] = tensors[key][1:]
    tensorfile.write(tmp_path / "model", sections)
    with pytest.raises(orthokeep.InputError, match="model: damaged: its class statistics"):
        vision.inspect(tmp_path / "model")

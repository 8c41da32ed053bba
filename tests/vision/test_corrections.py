"""Correcting our own detector, in PyTorch and in ONNX."""

import shutil
from collections import Counter

import pytest
from scenes import write_buttons

from orthokeep import vision
from orthokeep.vision.models.model import Model

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")


@pytest.fixture(params=[".safetensors", ".onnx"])
def model(request, colour_blind, once, tmp_path):
    """A copy that takes a button for a disc."""
    if request.param == ".safetensors":
        return shutil.copy(colour_blind, tmp_path)
    export = once("blind.onnx", lambda path: vision.export(colour_blind, path, learnable=True))
    shutil.copy(export.with_suffix(".orthokeep.safetensors"), tmp_path)
    return shutil.copy(export, tmp_path)


def names(model, folder):
    return Counter(one["class"] for one in vision.predict(model, folder))


def real_discs(model, scenes):
    return vision.evaluate(model, scenes)["classes"]["disc"]["recall"]


def test_a_false_detection_goes_and_can_still_become_a_class(model, scenes, tmp_path):
    fresh = write_buttons(tmp_path / "fresh", 20, 1)
    before, recall = names(model, fresh), real_discs(model, scenes)
    assert before["disc"] > 10
    vision.learn(model, write_buttons(tmp_path / "data", 12, 0), model, absent="disc")
    assert names(model, fresh)["disc"] <= 0.2 * before["disc"]
    assert real_discs(model, scenes) >= 0.9 * recall
    assert vision.inspect(model)["classes"] == ["bar", "disc"]
    vision.learn(model, write_buttons(tmp_path / "named", 12, 2, "button"), model)
    assert names(model, fresh)["button"] >= 15
    assert Model.load(model).statistics.counts[2] == 0


def test_a_few_misnamed_objects_get_a_known_name(model, scenes, tmp_path):
    data, fresh = write_buttons(tmp_path / "data", 7, 0, "bar"), tmp_path / "fresh"
    before, recall = names(model, write_buttons(fresh, 20, 1)), real_discs(model, scenes)
    vision.learn(model, data, model, labels="new", force=True)
    assert names(model, data)["disc"] <= 1
    assert names(model, fresh)["bar"] >= before["bar"] + before["disc"] / 2
    assert real_discs(model, scenes) >= 0.9 * recall


def test_corrections_are_merged_and_undone(colour_blind, beside_a_cross, tmp_path):
    data, replicas = write_buttons(tmp_path / "data", 12, 0), [tmp_path / "a", tmp_path / "b"]
    vision.learn(colour_blind, data, replicas[0], absent="disc")
    vision.learn(colour_blind, beside_a_cross, replicas[1], limit=10)
    vision.merge(colour_blind, replicas, both := tmp_path / "both")
    assert vision.inspect(both)["classes"] == ["bar", "disc", "cross"]
    assert names(both, data)["disc"] <= 2
    vision.undo(both, both)
    assert names(both, data) == names(colour_blind, data)


def test_mirroring_can_be_turned_off_for_good(run, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("orthokeep.vision.learning.training.basic.steps_for", lambda _: 2)
    options = "--backbone", "tiny", "--out", tmp_path / "model"
    for flag, mirrors in (("--mirror", (0, 1)), ("--no-mirror", ())):
        assert run("train", scenes / "test", *options, flag)[0] == 0
        assert Model.load(tmp_path / "model").adapter.traits.mirrors == mirrors

"""`history`, `undo`, `classes`, `learn --replace` and `merge`, on our own detector."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scenes import write_scenes
from stored_files import contents

import orthokeep
from orthokeep import InputError, vision
from orthokeep.core.memory.memory import statistics_in
from orthokeep.io import tensorfile
from orthokeep.vision.models.cells import DenseHead

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated", "ignore:.*skipped images")
STORED = Path(__file__).parents[1] / "stored"


def f1_by_class(model, data):
    return {name: s["f1"] for name, s in vision.evaluate(model, data)["classes"].items()}


def with_names(source, copy, **names):
    shutil.copytree(source, copy)
    for label in copy.glob("*.xml"):
        text = label.read_text()
        for old, new in names.items():
            text = text.replace(f">{old}<", f">{new}<")
        label.write_text(text)
    return copy


def test_the_history_says_what_was_learned_and_from_what(run, base_model, taught, beside_a_cross):
    (entry,) = json.loads(run("history", taught, "--json")[1])
    assert vision.history(base_model) == []
    assert (entry["new_classes"], entry["objects"]) == (["cross"], {"cross": 15})
    assert len(entry["images"]) == 15
    assert all((beside_a_cross / name).is_file() for name in entry["images"])
    assert entry["review"]["quality"]["cross"]["objects"] == 15
    printed = run("history", taught)[1]
    assert f"{entry['id']}, from {entry['parent']}" in printed
    assert "Learned cross from 15 images." in printed


def test_undo_is_exact_five_deep_and_repeats_no_backbone(run, base_model, beside_a_cross, tmp_path):
    path, earlier = Path(shutil.copy(base_model, tmp_path)), []
    for step in range(6):
        earlier.append(contents(path))
        if step in (2, 4):
            vision.classes(path, path, rename={"bar": "b"} if step == 2 else {"b": "disc"})
        else:
            vision.learn(path, beside_a_cross, path, limit=1, seed=step)
    entries = vision.history(path)
    assert [one["parent"] for one in entries[1:]] == [one["id"] for one in entries[:-1]]
    stored = tensorfile.read(path, "history", 2).tensors
    assert not [key for key in stored if "backbone" in key or "pyramid" in key]
    about = vision.inspect(path)
    assert 0 < about["undo_bytes"] < 3 * (about["memory_bytes"] + 100_000)
    for _ in range(5):
        assert run("undo", path, "--out", path)[0] == 0
        assert contents(path) == earlier.pop()
    assert len(vision.history(path)) == 1
    assert "keeps only its last 5" in run("undo", path, "--out", path)[2]
    assert "has no lesson to undo" in run("undo", base_model, "--out", path)[2]


def test_undo_gives_back_the_memory_that_remember_has_replaced_since(base_model, scenes, tmp_path):
    vision.classes(base_model, path := tmp_path / "model", threshold={"bar": 0.9})
    vision.remember(path, scenes / "test", path, budget="900kB")
    assert vision.inspect(path)["thresholds"] == {"bar": 0.9}
    vision.undo(path, path)
    assert contents(path) == contents(base_model)


def test_the_stored_history_opens_and_can_be_undone(tmp_path):
    stored, base = STORED / "history-v1.safetensors", tmp_path / "base"
    vision.load_model(STORED / "classifier-v1.safetensors").save(base)
    entries = json.loads((STORED / "history-v1.json").read_text())
    entries[0]["review"] |= {"changes": {}, "asked": {}}
    assert vision.history(stored) == entries
    model = vision.load_model(stored)
    assert (model.classes, vision.inspect(model)["thresholds"]) == (["shape"], {"shape": 0.25})
    vision.undo(stored, path := tmp_path / "model")
    assert vision.load_model(path).classes == [*vision.load_model(base).classes, "ring"]
    vision.undo(path, path)
    assert contents(path) == contents(base)


def test_version_2_of_the_history_opens():
    entries = json.loads((STORED / "history-v2.json").read_text())
    assert vision.history(STORED / "history-v2.safetensors") == entries


def test_classes_swap_names_all_at_once(taught, scenes, tmp_path):
    vision.classes(taught, tmp_path / "new", rename={"bar": "disc", "disc": "bar"})
    frame, swap = scenes / "test" / "scene0.png", {"bar": "disc", "disc": "bar"}
    before, after = (vision.load_model(one)(frame) for one in (taught, tmp_path / "new"))
    assert after.names == [swap[name] for name in before.names] != []


def test_an_added_class_merges_into_a_trained_one_and_goes_on_learning(taught, scenes, tmp_path):
    path, before = tmp_path / "new", f1_by_class(taught, scenes)
    assert vision.classes(taught, path, rename={"cross": "bar"})["classes"] == ["bar", "disc"]
    test = with_names(scenes / "test", tmp_path / "test", cross="bar")
    assert f1_by_class(path, test)["bar"] > min(before.values()) - 0.1
    write_scenes(tmp_path / "peas", 8, seed=2, new="pea")
    vision.learn(path, tmp_path / "peas", path, containing="pea")
    assert vision.load_model(path).classes == ["bar", "disc", "pea"]
    assert f1_by_class(path, test)["bar"] > min(before.values()) - 0.2


def test_a_removed_class_goes_to_no_other_and_can_come_back(taught, scenes, tmp_path):
    path, frames = tmp_path / "new", sorted((scenes / "test").glob("*.png"))
    vision.classes(taught, path, remove=["bar"])
    model = vision.load_model(path)
    for before, after in zip(vision.load_model(taught)(frames), model(frames), strict=True):
        assert after.names == [name for name in before.names if name != "bar"]
        assert [model.classes[index] for index in after.classes] == after.names
    vision.learn(path, scenes, path, containing="bar", limit=20)
    assert vision.evaluate(path, scenes)["classes"]["bar"]["recall"] > 0.7


def test_a_class_is_split_into_those_that_the_labels_name(run, taught, scenes, tmp_path):
    path = tmp_path / "new"
    vision.classes(taught, path, rename={"bar": "solid", "disc": "solid"})
    joined = contents(path)
    write_scenes(tmp_path / "data", 24, seed=7, new=None)
    assert run("learn", path, tmp_path / "data", "--replace", "solid", "--out", path)[0] == 0
    scores = vision.evaluate(path, scenes)["classes"]
    assert [*scores] == ["cross", "bar", "disc"]
    assert min(one["recall"] for one in scores.values()) > 0.7
    vision.undo(path, path)
    assert contents(path) == joined


def test_an_export_has_the_merged_and_removed_classes_and_the_thresholds(edited, scenes, export_of):
    path, graph = edited, export_of(edited)
    frames = sorted((scenes / "test").glob("*.png"))[:12]
    usual = sum(map(len, vision.load_model(path)(frames, threshold=0.02)))
    assert vision.load_model(graph).classes == ["disc"]
    session, count = onnxruntime.InferenceSession(graph), 0
    for frame, found in zip(frames, vision.load_model(path)(frames), strict=True):
        boxes, _, ids, names = session.run(None, {"image": np.asarray(Image.open(frame))})
        assert ([*names], [*ids]) == (found.names, [*found.classes])
        np.testing.assert_allclose(np.sort(boxes, 0), np.sort(found.boxes, 0), atol=0.5)
        count += len(found)
    assert 12 < count < usual


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "nothing to change"),
        (("--rename", "ring=x"), "has no class 'ring', only bar, disc"),
        (("--rename", "bar"), "--rename takes OLD=NEW"),
        (("--rename", "bar=Disc"), "differ only in case"),
        (("--rename", "bar=a", "--rename", "bar=b"), "use learn --replace"),
        (("--rename", "bar=(removed) x"), "cannot be the name"),
        (("--remove", "bar", "--remove", "disc"), "would remove every class"),
        (("--remove", "bar", "--rename", "bar=x"), "both renamed and removed"),
        (("--threshold", "bar=2"), "from 0 to 1"),
        (("--threshold", "0.5"), "--threshold takes CLASS=T"),
    ],
)
def test_a_wrong_edit_is_refused(run, base_model, tmp_path, options, message):
    status, _, err = run("classes", base_model, "--out", tmp_path / "new", *options)
    assert (status, message in err, (tmp_path / "new").exists()) == (2, True, False)


@pytest.fixture(scope="module")
def replicas(base_model, tmp_path_factory):
    """Two have learned crosses and one peas, and the last has learned all three lots in turn."""
    root, last = tmp_path_factory.mktemp("replicas"), base_model
    for seed, name in enumerate(["cross", "cross", "pea"]):
        write_scenes(data := root / f"data{seed}", 16, seed=10 + seed, new=name)
        vision.learn(base_model, data, root / str(seed), containing=name)
        vision.learn(last, data, last := root / "in-turn", containing=name)
    return [root / name for name in ("0", "1", "2", "in-turn")]


def test_merging_is_learning_in_turn_with_the_base_counted_once(run, base_model, replicas, scenes):
    *apart, in_turn = replicas
    out = in_turn.with_name("merged")
    assert run("merge", base_model, *apart, "--out", out)[0] == 0
    assert vision.inspect(out)["tasks"] == vision.inspect(in_turn)["tasks"] == 4
    merged, chained = (statistics_in(orthokeep.load(one)) for one in (out, in_turn))
    torch.testing.assert_close(merged.counts, chained.counts, atol=0, rtol=0.1)
    assert np.linalg.norm(
        merged.covariance() - (wanted := chained.covariance())
    ) < 0.15 * np.linalg.norm(wanted)
    assert vision.evaluate(out, scenes)["f1"] > vision.evaluate(in_turn, scenes)["f1"] - 0.1
    assert vision.history(out)[-1]["objects"] == {"cross": 32, "pea": 16}
    vision.undo(out, out)
    assert contents(out) == contents(base_model)


def test_models_that_share_no_base_or_share_a_lesson_are_refused(
    base_model, taught, replicas, tmp_path
):
    vision.merge(base_model, replicas[:2], tmp_path / "both")
    vision.classes(replicas[0], tmp_path / "renamed", rename={"bar": "b"})
    for base, models, message in (
        (taught, replicas[:2], "no lesson that started from this base"),
        (base_model, [base_model, taught], "is the base itself"),
        (base_model, [taught, taught], "would count twice"),
        (base_model, [tmp_path / "both", replicas[1]], "would count twice"),
        (base_model, [taught, tmp_path / "renamed"], "merge first"),
        (base_model, [taught], "two or more"),
    ):
        with pytest.raises(InputError, match=message):
            vision.merge(base, models, tmp_path / "out")


def test_memories_of_different_classes_do_not_merge(replicas):
    first, same, other = map(orthokeep.load, replicas[:3])
    with pytest.raises(InputError, match="different classes: bar, disc, cross against"):
        orthokeep.merge(first, other)
    both = orthokeep.merge(first, same)
    assert both.classes == ("bar", "disc", "cross")
    assert statistics_in(both).counts[2] == pytest.approx(32, abs=2)


def test_merged_dense_heads_are_the_blend_of_every_lesson():
    def taught(*lessons):
        head = DenseHead.unsolved(1, 7)
        for value, objects in lessons:
            rows = DenseHead(*(np.full_like(part, value) for part in head))
            head = head.blended(np.array([0]), rows._replace(objects=np.array([objects])))
        return head

    base, first, second = (1.0, 6.0), (5.0, 2.0), (-3.0, 4.0)
    joined = taught(base).merged(
        [taught(base, first), taught(base), taught(base, second)], [[0]] * 3
    )
    torch.testing.assert_close(joined, taught(base, first, second))

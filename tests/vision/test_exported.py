"""Models that learn in ONNX Runtime, against the same models in PyTorch."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from scenes import write_class_folders, write_scenes
from stored_files import contents

from orthokeep import InputError, vision
from orthokeep.vision.models.classifier.preprocessing import Preprocessing
from orthokeep.vision.models.model import Model
from orthokeep.vision.models.onnx.sessions import providers

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(autouse=True)
def _in_full_precision(monkeypatch):
    monkeypatch.setattr("orthokeep.vision.devices.has_bfloat16", lambda _: False)


@pytest.fixture(scope="module")
def pictures(scenes):
    images = [Image.open(scenes / "test" / f"scene{index}.png") for index in range(4)]
    odd = [images[1].resize((333, 201)), images[2].rotate(90, expand=True)]
    return [*images, *odd, Image.new("RGB", (96, 64), (40, 40, 40))]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, offline):
    root = tmp_path_factory.mktemp("classifier")
    write_class_folders(root / "new", ["crème"], 12, 1)
    write_class_folders(root / "test", ["bar", "crème", "disc"], 8, 2)
    old = write_class_folders(root / "old", ["bar", "disc"], 24, 0)
    vision.train(old, root / "base.safetensors", backbone="test_resnet", image_size=32)
    vision.export(root / "base.safetensors", root / "base.onnx", learnable=True)
    return root


def state_of(path):
    return path.with_suffix(".orthokeep.safetensors")


def assert_alike(found, wanted, atol):
    """In any order, and apart from those so near a threshold that they may fall either way."""
    for own, other in ((found, wanted), (wanted, found)):
        for box, score, name in zip(own.boxes, own.scores, own.names, strict=True):
            near = (abs(other.boxes - box).max(1) < 1) & (abs(other.scores - score) < atol)
            assert score < 0.1 + atol or name in np.array(other.names)[near]


def assert_runs_as_a_plain_graph(path, pictures):
    onnx.checker.check_model(path, full_check=True)
    session, model = onnxruntime.InferenceSession(str(path)), vision.load_model(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert sum(map(len, model(pictures))) >= 2
    for image, wanted in zip(pictures, model(pictures), strict=True):
        *boxes, scores, classes, names = session.run(None, {"image": np.asarray(image)})
        assert (list(names), classes.tolist()) == (wanted.names, wanted.classes.tolist())
        np.testing.assert_allclose(scores, wanted.scores, atol=0.01)
        np.testing.assert_allclose(boxes[0] if boxes else wanted.boxes, wanted.boxes, atol=0.3)


def test_the_export_detects_as_its_model_does(base_model, learnable, pictures):
    wanted, found = (
        vision.load_model(one)(pictures, threshold=0.1) for one in (base_model, learnable)
    )
    assert sum(map(len, wanted)) >= 4
    for pair in zip(found, wanted, strict=True):
        assert_alike(*pair, atol=1e-3)
    assert_runs_as_a_plain_graph(learnable, pictures)


@pytest.mark.parametrize("labels", ["new", "all"])
def test_a_lesson_is_the_one_that_pytorch_gives(
    base_model, learnable, beside_a_cross, pictures, tmp_path, labels
):
    """With `all`, the unlabelled old objects count as false, so both add corrections."""
    paths = {base_model: tmp_path / "new.safetensors", learnable: tmp_path / "new.onnx"}
    options = {"limit": 6, "labels": labels, "force": True}
    reviews = [vision.learn(a, beside_a_cross, b, **options) for a, b in paths.items()]
    wanted, found = map(Model.load, paths.values())
    for name, weight in found.adapter.weights().items():
        theirs = wanted.adapter.weights()[name]
        assert np.linalg.norm(weight - theirs) <= 0.02 * np.linalg.norm(theirs) + 1e-6, name
    assert found.adapter.classes == wanted.adapter.classes
    assert ("(removed) false disc" in found.adapter.classes) == (labels == "all")
    assert reviews[1]["changes"] == reviews[0]["changes"]
    assert reviews[1]["filled"] == reviews[0]["filled"]
    np.testing.assert_allclose(found.statistics.means, wanted.statistics.means, atol=0.02)
    if labels == "new":
        assert_runs_as_a_plain_graph(paths[learnable], pictures)


def test_it_learns_again_in_place_and_undo_is_exact(learnable, beside_a_cross, scenes, tmp_path):
    vision.learn(learnable, beside_a_cross, path := tmp_path / "belt.onnx", limit=10, check=scenes)
    first = path.read_bytes(), contents(state_of(path))
    write_scenes(peas := tmp_path / "peas", 4, 0, "pea")
    assert vision.learn(path, peas, path)["classes"] == ["bar", "disc", "cross", "pea"]
    assert [one["new_classes"] for one in vision.history(path)] == [["cross"], ["pea"]]
    assert vision.inspect(path)["tasks"] == 3
    vision.undo(path, path)
    assert (path.read_bytes(), contents(state_of(path))) == first
    assert vision.evaluate(path, scenes)["classes"]["cross"]["f1"] > 0.5
    vision.undo(path, path)
    assert path.read_bytes() == learnable.read_bytes()


@pytest.mark.parametrize(
    "change",
    [
        {"remove": ["bar"]},
        {"rename": {"bar": "disc"}},
        {"rename": {"bar": 'a "b"}'}, "threshold": {"disc": 0.05}},
    ],
)
def test_edited_classes_hold_in_any_program(base_model, learnable, pictures, tmp_path, change):
    vision.classes(base_model, wanted := tmp_path / "m.safetensors", **change)
    vision.classes(learnable, found := tmp_path / "m.onnx", **change)
    for pair in zip(
        *(vision.load_model(one)(pictures, threshold=0.1) for one in (found, wanted)), strict=True
    ):
        assert_alike(*pair, atol=1e-3)
    assert_runs_as_a_plain_graph(found, pictures)


def test_two_devices_merge(learnable, beside_a_cross, scenes, tmp_path):
    replicas = [tmp_path / f"{seed}.onnx" for seed in (0, 1)]
    for seed, path in enumerate(replicas):
        vision.learn(learnable, beside_a_cross, path, limit=5, seed=seed)
    vision.merge(learnable, replicas, merged := tmp_path / "merged.onnx")
    assert Model.load(merged).adapter.dense_head().objects.tolist() == [10]
    f1 = [vision.evaluate(one, scenes)["f1"] for one in (merged, *replicas)]
    assert f1[0] > min(f1[1:]) - 0.1


def test_watching_resumes(learnable, beside_a_cross, tmp_path, monkeypatch):
    monkeypatch.setattr("orthokeep.vision.data.arrivals.SETTLING_SECONDS", 0)
    saves = []
    for limit in (2, 3):
        watch = partial(vision.watch, report=saves.append, on_review=print, limit=limit)
        watch(learnable, beside_a_cross, tmp_path / "live.onnx")
    assert [(one["images"], one["total"]) for one in saves] == [(2, 2), (1, 3)]


def test_in_8_bits_it_is_smaller_and_still_learns(
    base_model, learnable, scenes, beside_a_cross, tmp_path
):
    vision.export(base_model, path := tmp_path / "m.onnx", learnable=True, int8=scenes / "train")
    assert {"MatMulInteger", "QuantizeLinear"} <= {
        one.op_type for one in onnx.load(path).graph.node
    }
    assert path.stat().st_size < 0.8 * learnable.stat().st_size
    assert vision.evaluate(path, scenes)["f1"] > vision.evaluate(base_model, scenes)["f1"] - 0.1
    vision.learn(path, beside_a_cross, path, limit=10)
    assert vision.evaluate(path, scenes)["classes"]["cross"]["f1"] > 0.5


def test_a_classifier_learns_as_in_pytorch(classifier, tmp_path):
    images = [Image.open(path) for path in sorted(classifier.glob("test/*/[01].png"))]
    found = []
    for name in ("base.safetensors", "base.onnx"):
        vision.learn(classifier / name, classifier / "new", tmp_path / name)
        found.append(vision.load_model(tmp_path / name)(images))
    assert "crème" in [one.names[0] for one in found[1]]
    for pair in zip(*found, strict=True):
        assert_alike(*pair, atol=0.01)
    assert_runs_as_a_plain_graph(tmp_path / "base.onnx", images)


@pytest.mark.filterwarnings("ignore:in 8 bits")
def test_a_classifier_goes_into_8_bits_without_a_memory(classifier, tmp_path):
    vision.export(
        classifier / "base.safetensors", path := tmp_path / "m.onnx", int8=classifier / "old"
    )
    assert not state_of(path).exists()
    assert vision.evaluate(path, classifier / "old")["f1"] > 0.7
    with pytest.raises(InputError, match="has no memory beside it"):
        vision.learn(path, classifier / "new", path)
    vision.remember(path, classifier / "old", path)
    assert vision.learn(path, classifier / "new", path)["new_classes"] == ["crème"]


@pytest.mark.parametrize("mode", ["center", "squash"])
@pytest.mark.parametrize("size", [(50, 91), (203, 77), (20, 20)])
def test_a_picture_is_cropped_as_timm_crops_it(pictures, mode, size):
    how = Preprocessing(input_size=(3, 32, 32), mean=(0, 0, 0), std=(1, 1, 1), crop_mode=mode)
    image = pictures[0].resize(size)
    np.testing.assert_allclose(
        np.asarray(how.cropped(image)) / 255, how(image).permute(1, 2, 0), atol=1e-6
    )


def test_what_cannot_learn_in_onnx_is_refused(run, base_model, first_release, basic, tmp_path):
    out = "--out", tmp_path / "m.onnx"
    for model in (first_release, basic):
        assert "as `train` makes it by default" in run("export", model, "--learnable", *out)[2]
    assert (
        "--fixed takes neither"
        in run("export", base_model, "--learnable", "--fixed", "9x9", *out)[2]
    )
    assert "ends in .onnx" in run("export", base_model, "--learnable", "--out", tmp_path / "m")[2]
    assert not (tmp_path / "m.onnx").exists()


def outside(model):
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin")


def changed(model):
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[::-1]


def newer(model):
    (entry,) = (one for one in model.metadata_props if one.key == "learnable")
    entry.value = json.dumps(json.loads(entry.value) | {"version": 99})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (outside, "keeps weights in other files"),
        (changed, "changed by another program"),
        (newer, "upgrade orthokeep"),
        (lambda model: model.ClearField("metadata_props"), "not written by"),
        (None, "cut off"),
    ],
)
def test_a_spoiled_file_is_named(run, learnable, tmp_path, spoil, cause):
    model = onnx.load(learnable)
    spoil and spoil(model)
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString()[: None if spoil else 9999])
    status, _, err = run("inspect", path)
    assert (status, str(path) in err, cause in err) == (2, True, True)


def test_only_cuda_is_used_unasked(monkeypatch):
    names = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CoreML", "CUDA", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    assert providers(None) == [(names[2], {}), names[3]]
    names.remove("CUDAExecutionProvider")
    assert providers(None) == names[2:]
    assert providers("CoreML") == [(names[1], {}), names[2]]


def test_a_missing_provider_is_named(monkeypatch):
    names = [f"{name}ExecutionProvider" for name in ("CUDA", "Azure", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    assert providers("cpu") == names[2:]
    assert providers("cuda:1") == [(names[0], {"device_id": "1"}), names[2]]
    with pytest.raises(InputError, match="'npu' is not available: ONNX Runtime has cuda, cpu"):
        providers("npu")


def test_version_1_opens_and_learns(beside_a_cross, tmp_path):
    for path in STORED.glob("learnable-v1.*"):
        shutil.copy(path, tmp_path)
    found = vision.load_model(path := tmp_path / "learnable-v1.onnx")(beside_a_cross / "0.png")
    wanted = json.loads((STORED / "learnable-v1-predictions.json").read_text())
    assert found.names == wanted["names"]
    np.testing.assert_allclose(found.boxes, wanted["boxes"], atol=0.1)
    assert vision.learn(path, beside_a_cross, path, limit=2)["objects"] == {"cross": 2}

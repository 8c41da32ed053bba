"""DETR, RT-DETR and D-FINE, against what transformers itself makes of them."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import tiny_detr
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from safetensors import SafetensorError
from scenes import write_beside_a_cross
from tiny_detr import KINDS, processor_of, random_model, write
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from orthokeep import InputError, vision
from orthokeep.vision.models.detr.adapter import Detr, _relative
from orthokeep.vision.models.detr.loss import image_loss, wanted_of
from orthokeep.vision.models.detr.network import Queries
from orthokeep.vision.models.pytorch.tensors import Targets

pytestmark = pytest.mark.filterwarnings("ignore:.*(had no memory|truncated|very images)")

NAMES = ("N/A", "bar", "N/A", "disc")


@pytest.fixture(scope="module")
def crosses(tmp_path_factory):
    return write_beside_a_cross(tmp_path_factory.mktemp("detr") / "crosses", 3)


@pytest.fixture
def image(crosses):
    """Of a size that the image processor has to change."""
    return Image.open(crosses / "0.png").resize((150, 110))


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "model", random_model("detr", NAMES))


@pytest.fixture
def steps(monkeypatch):
    def set_steps(count, **more):
        epochs = replace(Detr.schedule.epochs, steps=count, passes=count, **more)
        monkeypatch.setattr(Detr, "schedule", replace(Detr.schedule, views=1, epochs=epochs))

    set_steps(2)
    return set_steps


@torch.no_grad()
def outputs_of(folder, image):
    processor = AutoImageProcessor.from_pretrained(folder)
    outputs = tiny_detr.held(folder)(**processor(image, return_tensors="pt"))
    return outputs, processor.post_process_object_detection(outputs, 0, [image.size[::-1]])[0]


def renamed(data, name, folder):
    folder.mkdir()
    for file in data.iterdir():
        content = file.read_bytes()
        content = content.replace(b"cross", name.encode()) if file.suffix == ".xml" else content
        (folder / file.name).write_bytes(content)
    return folder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("kind", "changes", "processing"),
    [
        *((kind, {}, {}) for kind in KINDS),
        ("detr", {"decoder_layers": 6, "auxiliary_loss": True}, {}),
        ("detr", {"position_embedding_type": "learned"}, {}),
        ("detr", {"decoder_layers": 5}, {}),
    ],
)
def test_it_detects_what_transformers_does(kind, changes, processing, image, tmp_path):
    write(tmp_path, random_model(kind, **changes), processor_of(kind, **processing))
    theirs, adapter = outputs_of(tmp_path, image)[1], vision.load_model(tmp_path).adapter
    ours = adapter.detect(adapter.prepare_images([image]))
    torch.testing.assert_close(ours, (theirs["boxes"], theirs["labels"], theirs["scores"]))


@pytest.mark.parametrize("kind", KINDS)
def test_growing_keeps_the_old_outputs_and_the_last_rows_last(kind, image, tmp_path):
    old = write(tmp_path / "old", random_model(kind, NAMES))
    adapter = vision.load_model(old).adapter
    adapter.add_classes(["cross", "pea"])
    assert adapter.classes == ["N/A (0)", "bar", "N/A (2)", "disc", "cross", "pea"]
    assert adapter.real_classes() == ["bar", "disc", "cross", "pea"]
    adapter.write_file(new := tmp_path / "new")

    before, after = outputs_of(old, image)[0], outputs_of(new, image)[0]
    kept = [0, 1, 2, 3, 6] if kind == "detr" else [0, 1, 2, 3]
    torch.testing.assert_close(after.logits[..., kept], before.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(after.pred_boxes, before.pred_boxes)
    assert tiny_detr.held(new).config.id2label == dict(enumerate([*NAMES, "cross", "pea"]))
    if kind != "detr":
        was, table = (
            one.model.denoising_class_embed for one in (tiny_detr.held(old), adapter.model)
        )
        assert table.padding_idx == 6
        assert torch.equal(table.weight[[0, 1, 2, 3, 6]], was.weight)

    labels = [{"class_labels": torch.tensor([5]), "boxes": torch.full((1, 4), 0.5)}] * 2
    for model in (adapter.model, tiny_detr.held(new)):
        assert model.train()(torch.rand(2, 3, 64, 96), labels=labels).loss.isfinite()


@pytest.mark.parametrize("kind", ["detr", "d_fine"])
def test_three_lessons_change_only_the_layers_that_learn_and_the_new_rows(
    kind, crosses, steps, tmp_path
):
    first = model = write(tmp_path / "model", random_model(kind, NAMES))
    for name in ("a", "b", "c"):
        vision.learn(model, renamed(crosses, name, tmp_path / name), model := tmp_path / "learned")
    assert vision.inspect(model)["classes"][4:] == ["a", "b", "c"]
    before, after = (tiny_detr.held(one).state_dict() for one in (first, model))
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert any("decoder.layers" in name for name in changed)
    assert any("input_projection" in name for name in changed) == (kind == "detr")
    for name in changed:
        if "decoder.layers" not in name and "input_projection" not in name:
            assert len(after[name]) == len(before[name]) + 3
            assert torch.equal(after[name][:4], before[name][:4])
    files = [one / "preprocessor_config.json" for one in (first, model)]
    assert json.loads(files[0].read_text()) == json.loads(files[1].read_text())


@pytest.mark.parametrize("kind", KINDS[2:])
def test_the_real_time_models_learn_a_class(kind, crosses, steps, tmp_path):
    """Their weights are random, so this asks only that they find the crosses that they saw."""
    steps(200, rate=3e-3, class_rate=3e-2)
    model = tiny_detr.settled(kind, crosses)
    vision.learn(write(tmp_path / "old", model), crosses, tmp_path / "new")
    assert vision.evaluate(tmp_path / "new", crosses)["map50"] > 0.5


def test_the_folder_opens_without_orthokeep(folder, crosses, steps, tmp_path, capfd):
    capfd.readouterr()
    vision.learn(folder, crosses, tmp_path / "new")
    assert capfd.readouterr() == ("", "")
    code = (
        "import json, sys; sys.modules['orthokeep'] = None; from transformers import pipeline\n"
        "print(json.dumps(pipeline('object-detection', sys.argv[1])(sys.argv[2], threshold=0)))"
    )
    command = [sys.executable, "-c", code, tmp_path / "new", crosses / "0.png"]
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    theirs = outputs_of(tmp_path / "new", Image.open(crosses / "0.png"))[1]
    assert [one["label"] for one in found] == [(*NAMES, "cross")[one] for one in theirs["labels"]]


def test_a_lesson_that_does_not_fit_its_own_photos_is_doubted(folder, crosses, steps, tmp_path):
    (doubt,) = vision.learn(folder, crosses, tmp_path / "new")["doubts"]
    assert "on the very images that were learned" in doubt["text"]


def test_a_model_in_python_keeps_its_image_processor_and_is_not_changed(folder, crosses, steps):
    model = tiny_detr.held(folder)
    assert vision.load_model(model).adapter.network_summary() == ("DetrForObjectDetection", 96)
    larger = vision.add_classes(model, None, crosses)
    assert (model.config.num_labels, larger.config.label2id["cross"]) == (4, 4)
    with pytest.warns(UserWarning, match="DetrImageProcessor's defaults"):
        assert vision.load_model(random_model("detr"), classes=["a", "b"]).classes == ["a", "b"]
    with pytest.raises(InputError, match="4 class outputs, but 1 classes are named"):
        vision.load_model(model, classes=["a"])


def test_an_object_takes_an_idle_query_and_the_busy_one_keeps_its_answer():
    logits = torch.tensor([[6.0, -6, 0], [-6, -6, 0]], requires_grad=True)
    now = Queries(logits, torch.full((2, 4), 0.5), torch.arange(2))
    wanted = wanted_of(
        now, now._replace(logits=logits.detach()[:, ::2]), [0], torch.zeros(0, 4), softmax=True
    )
    cross = Targets(torch.full((1, 4), 0.5), torch.tensor([1]))
    image_loss(now, cross, wanted, softmax=True)[1].backward()
    assert logits.grad[0, 0] <= 0 <= logits.grad[0, 1]
    assert logits.grad[1, 1] < -1


def test_the_query_that_boxed_a_labelled_object_is_not_held_to_its_old_name():
    boxes = torch.tensor([[0.5, 0.5, 0.2, 0.2], [0.5, 0.5, 0.4, 0.8]])  # a vest, and a person
    now = Queries(torch.tensor([[6.0, 0], [6, 0]]), boxes, torch.arange(2))
    wanted = wanted_of(now, now, [0], boxes[:1], softmax=True)
    assert wanted.scores[:, 0].tolist() == pytest.approx([0, 1], abs=0.01)


def test_images_of_different_shapes_are_answered_in_one_step_as_they_are_alone(folder, image):
    adapter = vision.load_model(folder).adapter
    batch = [adapter.prepare_images([one])[1:] for one in (image, image.resize((60, 60)))]
    assert batch[0][1].shape != batch[1][1].shape
    for encoded, together in zip(batch, adapter.network.decode_for_learning(batch), strict=True):
        alone = adapter.network.decode(encoded)
        assert (together.logits - alone.logits).norm() < 0.02 * alone.logits.norm()
        assert len(together.earlier) == 1


def test_the_row_of_a_known_class_learns_from_its_labels(folder, crosses, steps, tmp_path):
    vision.learn(folder, renamed(crosses, "bar", tmp_path / "bars"), tmp_path / "new")
    before, after = (
        tiny_detr.held(one).class_labels_classifier for one in (folder, tmp_path / "new")
    )
    assert (before.weight != after.weight).any(1).tolist() == [False, True, False, False, False]


def test_selected_queries_are_compared_by_their_candidate_and_not_their_order():
    old = Queries(torch.tensor([[9.0], [0]]), torch.rand(2, 4), torch.tensor([7, 3]))
    now = Queries(torch.zeros(2, 2), torch.rand(2, 4), torch.tensor([5, 7]))
    wanted = wanted_of(now, old, [0], torch.zeros(0, 4), softmax=False)
    assert wanted.scores.round().tolist() == [[0, 0], [1, 0]]
    assert torch.equal(wanted.boxes, torch.stack([now.boxes[0], old.boxes[0]]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["DetrForSegmentation"]}, "DetrForSegmentation is not supported"),
        (
            {"architectures": ["YolosForObjectDetection"], "model_type": "yolos"},
            "YolosForObjectDetection is not supported",
        ),
        ({"auto_map": {"AutoConfig": "own.Config"}}, "needs code of its own"),
        ({"id2label": {"0": "bar"}}, "do not fit config.json: class_labels_classifier"),
        ({"id2label": dict.fromkeys("0124", "bar")}, "id2label has no 3"),
        ({"decoder_layers": 3}, "do not fit config.json"),
        ({"d_model": "wide"}, "cannot be loaded"),
    ],
)
def test_a_wrong_config_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=f"^{folder}: .*{message}"):
        vision.load_model(folder)


def test_another_model_in_python_is_refused_by_name():
    with pytest.raises(InputError, match="DetrModel is not supported"):
        vision.load_model(transformers.DetrModel(tiny_detr.config_of("detr", NAMES)))


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickled_weights_load_but_never_run_code(folder):
    weights = AutoModelForObjectDetection.from_pretrained(folder).state_dict()
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="cannot be loaded"):
        vision.load_model(folder)
    torch.save(weights, folder / "pytorch_model.bin")
    assert len(vision.load_model(folder).classes) == 4
    torch.save(weights | {"more": Touching(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="damaged, or hold code"):
        vision.load_model(folder)
    assert not (folder / "ran").exists()


def test_a_hub_name_is_fetched_and_other_paths_are_not(folder, monkeypatch, tmp_path):
    asked = set()

    def download(name, file):
        asked.add(name)
        if name != "owner/detr" or not (folder / file).exists():
            raise LocalEntryNotFoundError("offline")
        return str(folder / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    assert vision.inspect("owner/detr")["classes"][1] == "bar"
    with pytest.raises(
        InputError, match=r"^owner/dter: no such file or folder, .*cannot be reached"
    ):
        vision.load_model("owner/dter")
    for path in ("mistyped", "runs/best.pt", "a/b/c", tmp_path / "absent"):
        with pytest.raises(InputError, match=r"(?i)no such file"):
            vision.load_model(path)
    assert asked == {"owner/detr", "owner/dter"}
    vision.load_model("owner/detr").save("owner/detr-cans")
    assert vision.inspect("owner/detr")["classes"][1] == "bar"


@pytest.mark.parametrize("kind", ["detr", "rt_detr"])
def test_with_a_processor_that_pads_boxes_are_in_the_frame_of_its_training(kind, tmp_path):
    sizes = {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 96, "width": 96}}
    processor = type(processor_of(kind))(do_pad=True, **sizes)
    adapter = vision.load_model(write(tmp_path / "m", random_model(kind), processor)).adapter
    image, labelled = Image.new("RGB", (1280, 720)), {"bbox": [100, 500, 200, 200], "area": 1}
    annotations = {"image_id": 0, "annotations": [labelled | {"category_id": 0}]}
    (theirs,) = processor(image, annotations=annotations, return_tensors="pt")["labels"]
    inputs, box = adapter.prepare_images([image]), torch.tensor([[100.0, 500, 300, 700]])
    torch.testing.assert_close(_relative(Targets(box, None), inputs).boxes, theirs["boxes"])
    logits = torch.tensor([[9.0, -9, -9][: 2 + (kind == "detr")]])
    adapter._queries = lambda _: Queries(logits, theirs["boxes"], None)
    torch.testing.assert_close(adapter.detect(inputs)[0][:1], box)


def test_the_config_keeps_the_form_in_which_it_came(folder, crosses, steps, tmp_path):
    """An older transformers refuses keys that a newer one writes."""
    given = json.loads((folder / "config.json").read_text()) | {"transformers_version": "4.7.0"}
    del given["dropout"], given["giou_cost"]
    (folder / "config.json").write_text(json.dumps(given))
    vision.learn(folder, crosses, tmp_path / "new", force=True)
    saved = json.loads((tmp_path / "new/config.json").read_text())
    changed = {key for key in given | saved if given.get(key) != saved.get(key)}
    assert changed == {"id2label", "label2id", "orthokeep"}


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_no_file_of_its_folder_stays_mapped(folder, image):
    vision.load_model(folder).save(folder)
    (model := vision.load_model(folder))(image)
    assert (str(folder) in Path("/proc/self/maps").read_text(), bool(model)) == (False, True)


def test_a_missing_or_old_transformers_is_named(folder, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(InputError, match=r"model: needs transformers 5\.x .*, not 4\.57\.1"):
        vision.load_model(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    for source in (folder, "owner/detr"):
        with pytest.raises(InputError, match="transformers is not installed"):
            vision.load_model(source)


def test_it_is_written_only_where_nothing_else_is_lost(folder, monkeypatch, tmp_path):
    model, other = vision.load_model(folder), tmp_path / "bert"
    transformers.BertConfig().save_pretrained(other)
    for strange in (other, tmp_path):
        with pytest.raises(InputError, match="holds other files"):
            model.save(strange)
    with pytest.raises(InputError, match="saved as a folder"):
        model.save(tmp_path / "detr.pt")
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match="outside of it"):
        model.save(".")


def test_whoever_may_read_the_config_may_read_the_weights(folder, tmp_path):
    vision.load_model(folder).save(tmp_path / "copy")
    assert len({file.stat().st_mode for file in (tmp_path / "copy").iterdir()}) == 1


def test_a_full_disk_is_reported_and_leaves_the_old_model(folder, monkeypatch):
    def fail(*_):
        raise SafetensorError("No space left on device")

    model = vision.load_model(folder)
    monkeypatch.setattr(model.adapter.model, "save_pretrained", fail)
    with pytest.raises(InputError, match="cannot write: No space left"):
        model.save(folder)
    assert vision.load_model(folder).classes == model.classes


def test_evaluate_prints_only_the_classes_that_occur(crosses, tmp_path, run):
    names = [f"class{index}" for index in range(40)]
    _, printed, _ = run("evaluate", write(tmp_path / "m", random_model("detr", names)), crosses)
    assert "cross" in printed
    assert "more classes are neither labelled nor detected" in printed
    assert len(printed.splitlines()) < 30

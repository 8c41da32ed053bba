"""What every family must do. A new one adds a line to `CASES`."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tiny_torchvision
from PIL import Image
from scenes import write_beside_a_cross, write_buttons, write_class_folders, write_scenes

from orthokeep import InputError, study, vision
from orthokeep.study.comparison import tuning
from orthokeep.vision.commands import watch
from orthokeep.vision.data import arrivals
from orthokeep.vision.data.images import open_image
from orthokeep.vision.discovery.proposals import proposals_in
from orthokeep.vision.learning.stepped.epochs import EpochLoop
from orthokeep.vision.models.registry import families
from orthokeep.vision.models.saving.storage import file_name

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(truncated|finds no|had no memory|will say little|skipped images)"
)
TRAINED = Path(__file__).parents[2] / "trained"


class Case(NamedTuple):
    """A model that knows bars and discs."""

    family: str  # the name of its adapter's class
    in_python: Callable  # from the test's `request`
    file: Callable | None = None  # in a form that the command line opens


def from_fixture(family, name):
    def file(request):
        return request.getfixturevalue(name)

    return Case(family, lambda request: vision.load_model(file(request)), file)


def of_library(family, module, file):
    """The module is imported late, so that the other families' tests run without its library."""
    return Case(family, lambda request: import_module(module).held(file(request)), file)


def trained_yolo(request):
    write = partial(
        import_module("tiny_yolo").write_trained, scenes=request.getfixturevalue("scenes")
    )
    return request.getfixturevalue("once")("yolo.pt", write)


def trained_detr(request):
    return request.getfixturevalue("once")("rt-detr", partial(shutil.copytree, TRAINED / "rt-detr"))


def of_torchvision(family, kind, wrap=vision.load_model):
    def in_python(request):
        path = TRAINED / f"{kind}.safetensors"
        return wrap(tiny_torchvision.held(kind, path), classes=tiny_torchvision.OLD)

    return Case(family, in_python)


CASES = {
    "our detector": from_fixture("TunedDetector", "base_model"),
    "our basic detector": from_fixture("BasicDetector", "first_release"),
    "classifier": from_fixture("Classifier", "classifier"),
    "FCOS": of_torchvision("SingleStage", "fcos"),
    "Faster R-CNN": of_torchvision("TwoStage", "faster"),
    "YOLO": of_library("Yolo", "tiny_yolo", trained_yolo),
    "RT-DETR": of_library("Detr", "tiny_detr", trained_detr),
    "a user's adapter": of_torchvision("ByHand", "fcos", tiny_torchvision.ByHand),
}


class Data(NamedTuple):
    old: Path  # with no labels
    new: Path
    everything: Path
    test: Path


@pytest.fixture(scope="module")
def data_by_kind(tmp_path_factory, scenes):
    root = tmp_path_factory.mktemp("contract")
    for split, count in (("train", 24), ("val", 4), ("test", 6)):
        write_scenes(root / "boxes" / split, count, seed=len(split))
        write_class_folders(root / "folders" / split, ["bar", "cross", "disc"], count, len(split))
    write_class_folders(root / "new-folders", ["cross"], 16, seed=6)
    write_class_folders(root / "test-folders", ["bar", "cross", "disc"], 12, seed=7)
    photos = {
        "old-boxes": [scenes / "train" / f"scene{2 * index}.png" for index in range(24)],
        "old-folders": root.glob("folders/train/[bd]*/*"),
    }
    for name, images in photos.items():
        (root / name).mkdir()
        for index, image in enumerate(images):
            shutil.copy(image, root / name / f"{index}.png")
    write_beside_a_cross(root / "new-boxes", 40)
    return {
        kind: Data(root / f"old-{name}", root / f"new-{name}", root / name, test)
        for kind, name, test in (
            ("detector", "boxes", scenes / "test"),
            ("classifier", "folders", root / "test-folders"),
        )
    }


@pytest.fixture(scope="module")
def classifier(data_by_kind, once, offline):
    options = {"exclude": ["cross"], "backbone": "test_resnet", "image_size": 64}
    train = partial(vision.train, data_by_kind["classifier"].everything, **options)
    return once("classifier.safetensors", train)


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def held(case, request):
    return case.in_python(request)


@pytest.fixture
def data(held, data_by_kind):
    return data_by_kind[vision.inspect(held)["kind"]]


@pytest.fixture
def named(held, tmp_path):
    """A path that suits the model's own format."""
    adapter = vision.load_model(held).adapter
    return lambda stem: tmp_path / file_name(adapter, stem)


def test_every_registered_family_has_a_case():
    assert {one.__name__ for one in families()} <= {case.family for case in CASES.values()}


@pytest.fixture
def lesson(case, held, data, once):
    """A model with a memory, the same after a lesson on crosses, and what `learn` returned."""
    adapter = vision.load_model(held).adapter
    base, new = (file_name(adapter, stem) for stem in ("base", "new"))

    def write(folder):
        before = vision.evaluate(held, data.test)
        vision.remember(held, data.old, folder / base)
        result = vision.learn(vision.load_model(folder / base, like=held), data.new, folder / new)
        assert vision.evaluate(held, data.test) == before
        (folder / "result.json").write_text(json.dumps(result))

    folder = once(f"lesson-{case.family}", write)
    return folder / base, folder / new, json.loads((folder / "result.json").read_text())


def test_it_learns_a_class_and_keeps_the_others(case, held, data, lesson):
    before, (_, path, result) = vision.evaluate(held, data.test), lesson
    assert type(vision.load_model(held).adapter).__name__ == case.family
    new = vision.load_model(path, like=held)
    assert result["quality"]["cross"]["objects"] >= 13
    assert new.classes == result["classes"] == [*vision.inspect(held)["classes"], "cross"]
    assert vision.inspect(new)["tasks"] == 2

    after = vision.evaluate(new, data.test)["classes"]
    assert after["cross"]["f1"] > 0.5
    assert after["cross"]["precision"] > 0.5
    assert_kept(before["classes"], after, "bar", "disc")


def assert_kept(before, after, *names):
    for name in names:
        assert after[name]["recall"] > before[name]["recall"] - 0.25 > 0.25
        assert after[name]["precision"] > before[name]["precision"] - 0.25


by_steps = pytest.mark.parametrize("case", ["FCOS", "YOLO", "RT-DETR"], indirect=True)


@by_steps
def test_a_known_class_gets_better_and_keeps_its_index(held, data, named, lesson, tmp_path):
    """From now on, a cross is a kind of bar."""
    for source, name in (data.new, "new"), (data.test, "test"):
        for label in shutil.copytree(source, tmp_path / name).glob("*.xml"):
            label.write_text(label.read_text().replace(">cross<", ">bar<"))
    for odd in range(1, 40, 2):  # which has a real bar, with no label
        for path in (tmp_path / "new").glob(f"{odd}.*"):
            path.unlink()
    base = vision.load_model(lesson[0], like=held)
    vision.learn(base, tmp_path / "new", named("better"))
    better = vision.load_model(named("better"), like=held)
    assert better.classes == base.classes
    before, after = (vision.evaluate(one, tmp_path / "test")["classes"] for one in (base, better))
    assert after["bar"]["recall"] > before["bar"]["recall"] + 0.2
    assert after["bar"]["precision"] > 0.5
    assert_kept(before, after, "disc")


@by_steps
def test_a_false_detection_stops_and_real_objects_stay(held, data, named, lesson, tmp_path):
    base = vision.load_model(lesson[0], like=held)
    photos = write_buttons(tmp_path / "photos", 24, seed=0)
    assert vision.learn(base, photos, named("quiet"), absent=["disc"])["absent"] == ["disc"]
    models = base, vision.load_model(named("quiet"), like=held)
    fresh = [*write_buttons(tmp_path / "fresh", 20, seed=1).iterdir()]
    before, after = (sum(one.names.count("disc") for one in model(fresh)) for model in models)
    assert after < 0.4 * before
    before, after = (vision.evaluate(one, data.test)["classes"] for one in models)
    assert after["disc"]["recall"] > 0.5 * before["disc"]["recall"]
    assert_kept(before, after, "bar")


@pytest.fixture
def briefly(monkeypatch):
    """Few steps, for a test that does not ask how well the class is learned."""
    monkeypatch.setattr(EpochLoop, "_steps", lambda _: 3)


def detections(model, frames):
    return [(one.names, one.boxes.tolist(), one.scores.tolist()) for one in model(frames)]


@pytest.mark.usefixtures("briefly")
def test_its_classes_change_and_every_change_is_undone(held, data, named, tmp_path):
    def opened():
        return vision.load_model(named("model"), like=held)

    frames = sorted(data.old.iterdir())[:6]
    vision.remember(held, first_images(data.old, tmp_path / "old"), named("model"))
    states = [(opened().classes, detections(opened(), frames))]
    vision.learn(opened(), first_images(data.new, tmp_path / "few"), named("model"))
    states.append((opened().classes, detections(opened(), frames)))
    vision.classes(opened(), named("model"), rename={"bar": "disc", "cross": "x"})
    assert opened().classes[-2:] == ["disc", "x"]
    assert {name for one in opened()(frames) for name in one.names} - {"x"} == {"disc"}
    states.append((opened().classes, detections(opened(), frames)))
    vision.classes(opened(), named("model"), remove=["disc"], threshold={"x": 1})
    assert "disc" not in [*opened().classes, *(n for one in opened()(frames) for n in one.names)]
    folded = type(opened().adapter).__name__ == "Yolo"
    assert vision.inspect(opened())["thresholds"] == ({} if folded else {"x": 1})
    assert [one["command"] for one in vision.history(opened())] == ["learn", "classes", "classes"]
    while states:
        vision.undo(opened(), named("model"))
        assert (opened().classes, detections(opened(), frames)) == states.pop()


@pytest.mark.filterwarnings("ignore:.*learns by steps")
def test_a_merged_model_knows_what_either_replica_learned(held, data, named, lesson, tmp_path):
    base, replica = (vision.load_model(one, like=held) for one in lesson[:2])
    few = first_images(data.new, tmp_path / "few")
    for label in few.glob("*.xml"):
        label.write_text(label.read_text().replace(">cross<", ">star<"))
    for folder in few.glob("cross"):
        folder.rename(few / "star")
    vision.learn(base, few, named("other"), limit=1)
    replicas = [vision.load_model(named("other"), like=held), replica]
    vision.merge(base, replicas, named("merged"), force=True)  # A star is a cross, on purpose.
    merged = vision.load_model(named("merged"), like=held)
    assert merged.classes == [*base.classes, "star", "cross"]
    vision.classes(merged, named("merged"), rename={"star": "cross"})
    before = vision.evaluate(replica, data.test)["classes"]
    merged = vision.load_model(named("merged"), like=held)
    for name, after in vision.evaluate(merged, data.test)["classes"].items():
        assert after["recall"] > before[name]["recall"] - 0.4
    assert vision.learn(merged, few, named("merged"), limit=1, force=True)["classes"][-1] == "star"


def test_a_frame_may_be_an_array_a_picture_or_a_path(held, data):
    model, path = vision.load_model(held), data.old / "0.png"
    array, picture, file = model([np.asarray(Image.open(path)), Image.open(path), path])
    assert array.names == picture.names == file.names != []
    assert np.array_equal(array.boxes, file.boxes)
    assert [*array.scores] == sorted(array.scores, reverse=True)
    assert [one["class"] for one in vision.predict(held, path)] == array.names


@pytest.mark.usefixtures("briefly")
def test_add_classes_returns_the_kind_that_it_was_given(held, data, tmp_path):
    few = first_images(data.new, tmp_path / "few")
    larger = vision.add_classes(held, None, few, old=first_images(data.old, tmp_path / "old"))
    assert type(larger) is type(held)
    assert vision.inspect(larger)["classes"] == [*vision.inspect(held)["classes"], "cross"]


def first_images(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("[2-9].*", "??.*"))


@pytest.mark.usefixtures("briefly")
def test_watching_resumes(held, data, named, monkeypatch, tmp_path):
    monkeypatch.setattr(arrivals, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(watch, "POLLING_SECONDS", 0)
    old, saves = first_images(data.old, tmp_path / "old"), []
    for limit in (1, 2):
        vision.watch(held, data.new, named("new"), limit=limit, old=old, report=saves.append)
    assert [(one["images"], one["total"]) for one in saves] == [(1, 1), (1, 2)]
    assert vision.load_model(named("new"), like=held).classes[-1] == "cross"


@pytest.mark.usefixtures("briefly")
def test_compare_starts_from_it(held, data, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_TRIALS", 1)
    options = {"new": "cross", "stream": "new", "limit": 2, "methods": ["auto", "output"]}
    results = study.compare(data.everything, tmp_path, model=held, **options)
    assert results["before"]["classes"] == vision.evaluate(held, data.everything)["classes"]
    assert [one["curve"][-1]["images"] for one in results["methods"].values()] == [2, 2]
    assert (tmp_path / "report.html").exists()


@pytest.mark.usefixtures("briefly")
def test_the_command_line_opens_it_or_says_why_not(case, held, data, named, run, request, tmp_path):
    if not case.file:
        vision.load_model(held).save(named("weights"))
        with pytest.raises(InputError, match=r"only your own code can build.*like=model"):
            vision.load_model(named("weights"))
        return
    few, old = first_images(data.new, tmp_path / "few"), first_images(data.old, tmp_path / "old")
    assert run("remember", case.file(request), old, "--out", named("model"))[0] == 0
    assert run("learn", named("model"), few, "--out", named("model"))[0] == 0
    assert json.loads(run("inspect", named("model"), "--json")[1])["classes"][-1] == "cross"
    assert json.loads(run("evaluate", named("model"), data.everything, "--json")[1])["f1"] > 0
    assert json.loads(run("predict", named("model"), old, "--json")[1]) != []


def test_one_example_finds_itself_among_its_proposals(case, held, data, tmp_path):
    if case.family == "ByHand":
        with pytest.raises(InputError, match="ByHand has no features"):
            vision.discover(held, data.old, tmp_path / "out")
        return
    (photos := tmp_path / "photos").mkdir()
    for path in sorted(data.old.iterdir())[:4]:
        shutil.copy(path, photos)
    proposals = proposals_in(vision.load_model(held).adapter, open_image(path))
    like = f"{path.name}:{','.join(map(str, proposals.boxes[0]))}"
    (group,) = vision.discover(held, photos, tmp_path / "out", like=like)["groups"]
    first = [(one["image"], one["box"]) for one in group["objects"][:5]]
    assert (path.name, pytest.approx(proposals.boxes[0].tolist(), abs=0.1)) in first

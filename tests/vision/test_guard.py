"""What the review measures, and which lessons the guard refuses."""

import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scenes import relabelled, write_scenes

from orthokeep import ForgettingError, vision
from orthokeep.io import tensorfile
from orthokeep.vision.commands import watch
from orthokeep.vision.data import Sample, arrivals
from orthokeep.vision.data.boxes import Detections, as_boxes
from orthokeep.vision.review.changes import Frame, Outcome, changes_by_class, outcomes_of
from orthokeep.vision.review.guard import Guard, Limits
from orthokeep.vision.review.harm import f1_drops

pytestmark = pytest.mark.filterwarnings("ignore:.*truncated")
CLASSES = ["cup", "bottle", "lid", "can"]


def box(place):
    return (20 * place, 0, 20 * place + 10, 10)


def found(*rows):
    places, names, scores = zip(*rows, strict=True)
    classes = np.array([*map(CLASSES.index, names)])
    return Detections(as_boxes([*map(box, places)]), classes, np.array(scores))


def adapter(classes):
    least = np.full(len(classes), 0.5)
    return SimpleNamespace(classes=classes, output_thresholds=lambda: least, solvable=lambda: None)


def test_each_sure_detection_is_counted_once_and_what_was_asked_apart():
    sample = Sample(Path(), (999, 9), ("can", "bottle"), (box(4), box(7)), refuted=(box(5),))
    before = found(*((n, "cup", 0.55 if n == 3 else 0.9) for n in range(6)), (8, "bottle", 0.55))
    after = found(
        (0, "cup", 0.55),
        (2, "bottle", 0.9),
        (4, "can", 0.9),
        *((n, "bottle", 0.9) for n in (6, 7, 8)),
        (9, "bottle", 0.55),
    )
    old, new = adapter(CLASSES[:3]), adapter(CLASSES)
    outcomes = [*outcomes_of(old, new, Frame(sample, before, after))]
    assert changes_by_class(outcomes, old.classes) == {
        "cup": {"before": 3, "kept": 1, "lost": 1, "renamed": 1, "new": 0},
        "bottle": {"before": 0, "kept": 0, "lost": 0, "renamed": 0, "new": 2},
        "lid": None,
    }
    asked = [(one.kind, one.name, one.other) for one in outcomes if one.asked]
    assert asked == [("renamed", "cup", "can"), ("lost", "cup", None), ("new", "bottle", None)]


@pytest.mark.parametrize(
    ("kept", "lost", "overruled", "absent", "harmful"),
    [
        (0, 1, 0, (), False),
        (0, 5, 0, (), True),
        (200, 20, 0, (), False),
        (200, 80, 0, (), True),
        (0, 0, 20, (), True),
        (100, 0, 20, (), False),
        (0, 0, 20, ("cup",), False),
    ],
)
def test_a_few_detections_prove_little(kept, lost, overruled, absent, harmful):
    one = Outcome("kept", "cup", Sample(Path(), (9, 9), (), ()), box(0))
    outcomes = [one] * kept + [one._replace(kind="lost")] * lost
    outcomes += [one._replace(kind="lost", asked=True, certainty=0.9)] * overruled
    old = SimpleNamespace(adapter=adapter(CLASSES), statistics_of_every_class=None)
    assert (f1_drops(old, old.adapter, outcomes, absent)["cup"] > 0.1) == harmful


def test_the_check_holds_for_each_class_as_well_as_for_the_mean():
    guard = Guard(Limits(), adapter(CLASSES))
    guard.samples = [Sample(Path(), (9, 9), ("cup",), (box(0),))] * 10
    check = {"before": 0.9, "after": 0.87, "classes": {"cup": {"before": 0.9, "after": 0.75}}}
    assert "cup's F1 would fall from 0.90 to 0.75" in guard.refusal(guard.drops(check), {}, check)


def test_a_sound_lesson_keeps_the_detections_and_names_what_is_unchecked(
    run, base_model, taught, scenes, tmp_path
):
    changes = vision.history(taught)[0]["review"]["changes"]
    assert all(one["kept"] >= 0.7 * one["before"] > 0 for one in changes.values())
    data = relabelled(tmp_path / "data", 4, "bar", "bar")
    lesson = "learn", taught, data, "--out", tmp_path / "new", "--force"
    assert json.loads(run(*lesson, "--json")[1])["changes"]["cross"] is None
    assert "Unchecked, since no frame showed them: cross." in run(*lesson)[1]
    with_old = json.loads(run(*lesson, "--json", "--old", scenes / "test")[1])["changes"]
    assert with_old["cross"]["before"] > 5


def test_harm_is_refused_by_default_shown_as_crops_and_can_be_forced(
    run, base_model, scenes, tmp_path
):
    data, out = relabelled(tmp_path / "data", 20, "disc", "ball"), tmp_path / "new"
    status, printed, error = run("learn", base_model, data, "--out", out)
    assert (status, printed, out.exists()) == (3, "", False)
    assert "disc's F1 would likely fall" in error
    assert "--force" in error
    measured = "--check", scenes, "--report", (page := tmp_path / "page.html")
    assert "disc's F1 would fall from" in run("learn", base_model, data, "--out", out, *measured)[2]
    assert "Refused, and no model was written" in page.read_text()
    assert "now called disc, would " in page.read_text()
    assert run("learn", base_model, data, "--out", out, "--force")[0] == 0
    assert vision.evaluate(out, scenes)["classes"]["disc"]["recall"] < 0.8


@pytest.mark.parametrize("options", [{"absent": "disc"}, {"labels": "all"}])
def test_real_objects_that_are_called_false_are_refused(options, base_model, tmp_path):
    data = relabelled(tmp_path / "data", 20, "bar", "bar")
    if "labels" in options:
        data = relabelled(tmp_path / "none", 20, "nothing", "nothing")
    with pytest.raises(ForgettingError, match="disc's F1"):
        vision.learn(base_model, data, tmp_path / "new", **options)


def test_the_same_guard_covers_watch_add_classes_and_merge(
    base_model, scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr(arrivals, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(watch, "POLLING_SECONDS", 0)
    data, out = relabelled(tmp_path / "data", 20, "disc", "ball"), tmp_path / "new"
    with pytest.raises(ForgettingError, match="disc's F1"):
        vision.watch(base_model, data, out, limit=20)
    with pytest.raises(ForgettingError, match=r"disc's F1.*force=True"):
        vision.add_classes(vision.load_model(base_model), None, data)
    replicas = [tmp_path / name for name in ("cross", "plus")]
    for seed, replica in enumerate(replicas):
        write_scenes(crosses := tmp_path / f"data{seed}", 40, seed)
        for label in crosses.glob("*.xml"):
            label.write_text(label.read_text().replace(">cross<", f">{replica.name}<"))
        vision.learn(base_model, crosses, replica, containing=replica.name)
    with pytest.raises(ForgettingError, match=r"(cross|plus)'s F1"):
        vision.merge(base_model, replicas, out)
    assert not out.exists()
    assert vision.merge(base_model, replicas, out, force=True)["classes"][2:] == ["cross", "plus"]


@pytest.mark.parametrize(
    "command",
    [
        "learn model data --out new --report model",
        "learn model data --out new --report data/0.xml",
        "learn model data --out new --report new",
        "learn model data --out data/0.png",
        "evaluate model data --report data/0.xml",
        "train data --out data/0.xml",
        "classes model --remove bar --out data/0.xml",
        "export model --out data/0.xml",
        "export model --out link",
        "predict model . --out data",
        "twin fit plant.toml --readings totals.csv --out totals.csv",
        "twin run plant.toml --readings totals.csv --out .",
    ],
)
def test_no_output_replaces_an_input(command, run, base_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(base_model, "model")
    Path("link").hardlink_to("model")
    shutil.copy(Path(vision.__file__).parents[1] / "plant" / "paper.toml", "plant.toml")
    Path("totals.csv").write_text("time\n")
    relabelled(tmp_path / "data", 12, "disc", "disc")
    before = {one: one.read_bytes() for one in tmp_path.rglob("*") if one.is_file()}
    status, _, error = run(*command.split())
    assert (status, "choose another" in error or "give a name" in error) == (2, True)
    assert {one: one.read_bytes() for one in before} == before


def test_a_full_disk_exits_with_a_status_that_a_service_restarts(
    run, base_model, tmp_path, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensorfile, "save_file", full)
    status, _, error = run("classes", base_model, "--remove", "bar", "--out", tmp_path / "new")
    assert (status, "new: cannot write: No space left" in error) == (1, True)

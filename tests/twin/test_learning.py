import random
import runpy
import shutil
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from plants import events, ran, written
from safetensors.torch import load_file, save_file
from scenes import draw_scene, write_scenes

from orthokeep import InputError, vision
from orthokeep.core.memory.statistics import RunningStatistics
from orthokeep.plant.layout import describe
from orthokeep.plant.simulator import curves
from orthokeep.twin import Reading, Sample, Twin
from orthokeep.twin.camera import learning as camera_learning
from orthokeep.twin.checkpoint import Checkpoint
from orthokeep.twin.learning import model_update
from orthokeep.twin.node import Node
from orthokeep.twin.topology import Topology
from orthokeep.vision.learning.targets.totals import _whitened

EXAMPLES = Path(__file__).parents[2] / "examples" / "twin"
MASSES = {"bar": 0.01, "disc": 0.01, "pea": 0.05}
PLANT = """
version = 1
[materials]
bar = { length = 0.1, width = 0.1, mass = 0.01 }
disc = { length = 0.1, width = 0.1, mass = 0.01 }
pea = { length = 0.1, width = 0.1, mass = 0.05, magnetic = 1 }
[twin]
unknown = ["pea"]
[nodes.feed]
type = "feed"
to = "belt"
[nodes.belt]
type = "conveyor"
delay = 10
camera = { model = "colour-blind.safetensors", learn = true, buffer = 60 }
scale = { noise = 0.005 }
to = "magnet"
[nodes.magnet]
type = "magnetic_sorter"
field = { value = 0.6, min = 0.6, max = 0.6 }
metal = "metal"
non_metal = "rest"
[nodes.metal]
type = "outlet"
scale = { noise = 0.006 }
[nodes.rest]
type = "outlet"
"""


@pytest.fixture(scope="module")
def peas(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("peas") / "test", 20, 1, "pea")
    return folder


def belt(seconds, new="pea"):
    """Each second's image and the names in it. The share of peas changes every 15 seconds."""
    rng = random.Random(0)
    for second in range(seconds):
        names = rng.choices(["bar", "disc", new], [1, 1, (0.3, 2, 1, 4)[second // 15 % 4]], k=2)
        yield draw_scene(names, rng)[0], names


def operated(path, seconds, sampled):
    twin, periods, inputs, passed = Twin(path), [], [], []
    noise = random.Random(1).gauss
    for second, (image, names) in enumerate(belt(seconds)):
        image.save(file := BytesIO(), "PNG")
        passed.append({name: mass * names.count(name) for name, mass in MASSES.items()})
        weight = sum(passed[-1].values()) + noise(0, 0.005)
        inputs.append(Reading(node="belt", time=second, frame=file.getvalue(), scale=weight))
        if second >= 10:
            metal = passed[second - 10]["pea"] + noise(0, 0.006)
            inputs.append(Reading(node="metal", time=second, scale=metal))
        if sampled and second > 30 and second % 15 == 9:  # after the belt
            masses = {n: sum(one[n] for one in passed[second - 24 : second - 9]) for n in MASSES}
            inputs.append(Sample(node="magnet", start=second - 14, end=second + 1, masses=masses))
        if second % 5 == 4:
            periods.append(twin.step((second + 1) // 5, inputs))
            inputs = []
    return twin, periods


@pytest.mark.parametrize("sampled", [True, False], ids=["samples", "residuals"])
def test_the_camera_learns_a_class_with_no_boxes(
    sampled, colour_blind, peas, tmp_path, monkeypatch
):
    monkeypatch.setattr(camera_learning, "_LESSONS", (90,))
    shutil.copy(colour_blind, tmp_path)
    declared = [('unknown = ["pea"]', ""), ("scale = { noise = 0.005 }", "")]
    path = written(tmp_path, PLANT, *([] if sampled else declared))
    twin, periods = operated(path, 165 if sampled else 250, sampled)
    assert "belt.camera disagrees with the plant" in " ".join(events(periods, "flagged"))
    (lesson,) = events(periods, "learned")
    assert lesson.startswith("belt.camera learned pea")
    assert (tmp_path / "colour-blind.safetensors").read_bytes() == colour_blind.read_bytes()
    scores = vision.evaluate(tmp_path / "colour-blind-1.safetensors", peas)["classes"]
    assert min(one["f1"] for one in scores.values()) > 0.7
    camera = twin._nodes["belt"].camera
    kilograms, found = camera.state.sensor.weighed["pea"]
    assert kilograms / found == pytest.approx(0.05, rel=0.3)
    assert len([*camera.frames.folder.iterdir()]) <= 70 + 90  # the buffer, and what the lesson held
    (node := twin._nodes["belt"]).save()
    assert Checkpoint.load(node.path, node.checkpoint).camera == camera.state


def test_a_restarted_camera_keeps_its_frames_and_takes_up_a_declared_material(
    colour_blind, tmp_path
):
    def started(*changes):
        plant = describe(written(tmp_path, PLANT, *changes))
        return Node(plant, Topology(plant), "belt", tmp_path / "state", advisory=False)

    shutil.copy(colour_blind, tmp_path)
    node = started()
    for second, (image, _) in enumerate(belt(4)):
        image.save(file := BytesIO(), "PNG")
        node.take(Reading(node="belt", time=second + 0.5, frame=file.getvalue()))
    node.save()
    node = started(('unknown = ["pea"]', ""))
    assert len(node.camera.frames.between(0.5, 4.5)) == 4
    assert node.materials.pending == ["pea"]


@pytest.fixture(scope="module")
def groups(tmp_path_factory):
    folder, counts = tmp_path_factory.mktemp("frames"), [0] * 4
    for second, (image, names) in enumerate(belt(60)):
        image.save(folder / f"span {second // 15}-{second}.png")
        counts[second // 15] += names.count("pea")
    return folder, counts


@pytest.mark.parametrize(("column", "each"), [("count", 1), ("Mass (kg)", 0.05)])
def test_learn_takes_totals(column, each, run, colour_blind, groups, peas, tmp_path):
    rows = [f"span {n}-*;pea;{count * each:.2f}" for n, count in enumerate(groups[1])]
    (totals := tmp_path / "totals.csv").write_text(
        "\r\n".join([f"Images;Class;{column}", *rows]).replace(".", ",")
    )
    out = tmp_path / "new.safetensors"
    assert (
        "New classes: pea"
        in run("learn", colour_blind, groups[0], "--totals", totals, "--out", out)[1]
    )
    assert min(one["f1"] for one in vision.evaluate(out, peas)["classes"].values()) > 0.7


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("none*,pea,1,", r"line 2: none\* matches no image"),
        ("../*,pea,1,", "line 2: .*must lie within"),
        ("span 0*,pea,1,\n*,pea,1,", "line 3: .*must not overlap"),
        ("span 0*,pea,1,1", "line 2: give either"),
        ("span 0*,Disc,1,", "has the class 'Disc' and the model 'disc'"),
    ],
)
def test_bad_totals_are_named(rows, message, colour_blind, groups, tmp_path):
    (tmp_path / "totals.csv").write_text(f"images,class,count,mass\n{rows}")
    with pytest.raises(InputError, match=rf"totals\.csv: {message}"):
        vision.learn(colour_blind, groups[0], tmp_path / "new", totals=tmp_path / "totals.csv")


def test_totals_of_objects_that_the_model_does_not_find_are_refused(colour_blind, tmp_path):
    """Clear film passes over the belt, and does not show in the frames."""
    counts = [0] * 4
    for second, (image, names) in enumerate(belt(60, "film")):
        image.save(tmp_path / f"{second // 15}-{second}.png")
        counts[second // 15] += names.count("film")
    rows = "".join(f"{n}-*,film,{count}\n" for n, count in enumerate(counts))
    (tmp_path / "totals.csv").write_text(f"images,class,count\n{rows}")
    with pytest.raises(InputError, match="no kind of detection follows the totals of film"):
        vision.learn(colour_blind, tmp_path, tmp_path / "new", totals=tmp_path / "totals.csv")


@pytest.mark.parametrize("objects", [10, 30, 2000])
def test_a_covariance_from_few_objects_makes_no_outliers_of_their_like(objects):
    """Undamped, most directions would count a hundred times, and no total could move an object."""
    size, rng = 100, np.random.default_rng(0)
    running = RunningStatistics(1, size)
    running.add(rng.normal(size=(objects, size)), np.zeros(objects, int))
    points, means = _whitened(running.statistics(), rng.normal(size=(200, size)))
    assert 0.1 < np.square(points - means).mean() < 1.2


def test_a_machine_model_follows_wear_and_keeps_the_other_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(model_update, "_LESSONS", (50,))
    example = runpy.run_path(shutil.copy(EXAMPLES / "magnet.py", tmp_path))
    path = written(tmp_path, (EXAMPLES / "wear.toml").read_text(), ("at = 300", "at = 80"))
    shutil.copy(path, tmp_path / "wear.toml")
    model = example["trained"](*example["logged"](0, steps=200))
    save_file(model.state_dict(), tmp_path / "magnet.safetensors")
    periods, _ = ran(path, 420)
    assert events(periods, "flagged") == ["magnet.model disagrees with the plant"]

    def lifted():
        flows = torch.tensor([[0.045, 0.024, 0.011, 0.014, 0.04]] * 2)
        return (
            (model(flows, {"field": torch.tensor([0.4, 0.9])}, None)[:, 0] * flows).sum(1).tolist()
        )

    before = lifted()
    model.load_state_dict(load_file(tmp_path / "magnet-1.safetensors"))
    kept, followed = lifted()
    assert kept == pytest.approx(before[0], rel=0.02)
    worn = 0.04 * curves.magnet(1, 0.03, 0.3 * 0.9, 0.134 / 0.25)[0]
    assert abs(followed - worn) < abs(before[1] - worn) / 3

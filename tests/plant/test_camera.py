import csv
from itertools import islice

import numpy as np
import pytest

from orthokeep.plant import simulate
from orthokeep.plant.layout import Camera, read_layout
from orthokeep.plant.simulator.camera import Renderer, frames
from orthokeep.plant.simulator.items import Item, Placed
from orthokeep.plant.simulator.looks import LOOKS
from orthokeep.plant.simulator.simulation import Plant
from orthokeep.vision.data import DataSet, class_names


@pytest.fixture(scope="module")
def renderer():
    return Renderer(Camera(belt_colour=(0, 0, 0)), seed=0)


def lying(name, along, angle=0.0):
    material = read_layout().materials[name].model_copy(update={"spread": 0})
    return Placed(Item.draw(name, material, np.random.default_rng(3)), along, 0.25, angle, False)


@pytest.mark.parametrize("name", read_layout().materials)
def test_a_box_has_its_objects_place_and_size(renderer, name):
    placed = lying(name, 2 * 1.08 + 0.5, angle=np.pi / 2)
    frame = renderer.frame([placed], time=2)
    ((label, (x0, y0, x1, y1)),) = frame.objects
    assert (label, frame.image.size, frame.masses) == (name, (1080, 512), {name: placed.item.mass})
    assert ((x0 + x1) / 2, (y0 + y1) / 2) == pytest.approx((500, 250), abs=8)
    assert (x1 - x0, y1 - y0) == pytest.approx(
        (1000 * placed.item.width, 1000 * placed.item.length), rel=0.2
    )


def test_an_object_on_the_edge_shows_in_two_frames_and_weighs_in_one(renderer):
    first, second = (renderer.frame([lying("bottle", 1.07)], time) for time in (0, 1))
    assert (first.objects[0][1][2], second.objects[0][1][0]) == (1080, 0)
    assert (list(first.masses), list(second.masses)) == (["bottle"], [])


def test_the_frames_hold_all_the_mass_on_the_belt():
    filmed = sum(sum(frame.masses.values()) for frame in islice(frames(read_layout(), 4), 10))
    plant = Plant(read_layout(), 4)
    landed = [placed for _ in range(12) for placed in plant.step().landed["middle_belt"]]
    assert filmed == pytest.approx(sum(p.item.mass for p in landed if 0 <= p.along < 10.8))


def test_colour_does_not_give_the_class_away():
    y, x = np.mgrid[-30:30:3, -55:55:3].reshape(2, -1).astype(np.float32)
    surfaces = [
        look(x, y, (55, 30), np.random.default_rng([i, seed]))
        for i, look in enumerate(LOOKS.values())
        for seed in range(80)
    ]
    colours = np.array([np.average(s.colours, 0, s.cover) for s in surfaces])
    classes = np.arange(400) // 80
    neighbours = np.linalg.norm(colours[:, None] - colours, axis=2).argsort(1)[:, 1]
    assert np.mean(classes[neighbours] == classes) < 0.4  # chance is 0.2


def test_simulate_writes_the_same_data_in_either_format(run, tmp_path):
    status, out, _ = run("simulate", "--out", tmp_path / "yolo", "--seconds", 8, "--exclude", "can")
    assert (status, out.split(": ")[1]) == (0, "6 train frames, 1 val frames, 1 test frames.\n")
    simulate(tmp_path / "coco", seconds=8, exclude=["can"], format="coco")
    yolo, coco = (DataSet(tmp_path / name).training() for name in ("yolo", "coco"))
    assert class_names(yolo) == ["bottle", "cup", "paper_ball", "paper_roll"]
    for one, other in zip(yolo, coco, strict=True):
        assert (one.names, one.image.read_bytes()) == (other.names, other.image.read_bytes())
        np.testing.assert_allclose(one.boxes, other.boxes, atol=0.01)
    rows = list(csv.DictReader((tmp_path / "yolo/flows.csv").read_text().splitlines()))
    assert [(tmp_path / "yolo" / row["image"]).exists() for row in rows] == [True] * 8
    assert sum(float(row["cup"]) for row in rows) > 0 == sum(float(row["can"]) for row in rows)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out .", "not an empty folder"),
        ("--out new --exclude tin", "no material 'tin'"),
        ("--out new --seconds 0", "at least 1"),
        ("--out new --format voc", "yolo or coco"),
        ("--out new --plant absent.toml", "absent.toml: no such file"),
    ],
)
def test_bad_input_leaves_the_folder_as_it_was(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").touch()
    status, _, err = run("simulate", *arguments.split())
    assert (status, len(err.splitlines())) == (2, 1)
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]

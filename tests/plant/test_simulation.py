import math
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from orthokeep import InputError
from orthokeep.plant.layout import PAPER, Outlet, read_layout
from orthokeep.plant.simulator import belt, curves
from orthokeep.plant.simulator.items import Item
from orthokeep.plant.simulator.simulation import Plant


def edited(tmp_path, *changes):
    text = PAPER.read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new, 1)
    (tmp_path / "plant.toml").write_text("\ufeff" + text, encoding="utf-8")
    return tmp_path / "plant.toml"


def run(plant, seconds):
    return [plant.step() for _ in range(seconds)]


def entered(history, node):
    return [item for second in history for item in second.entered[node]]


@pytest.mark.parametrize(
    "changes", [[], [('to = "large_magnet"', 'to = "siever"')]], ids=["paper", "loop"]
)
def test_mass_is_conserved(tmp_path, changes):
    plant = Plant(read_layout(edited(tmp_path, *changes)), seed=0)
    history = run(plant, 60)
    outlets = [name for name, node in plant.layout.nodes.items() if isinstance(node, Outlet)]
    left = sum(item.mass for name in outlets for item in entered(history, name))
    fed = sum(item.mass for item in entered(history, "feed"))
    assert 0 < left < fed == pytest.approx(left + plant.mass_under_way())


def test_a_seed_fixes_a_run_and_a_set_point_leaves_the_feed():
    first, again, turned, other = (Plant(read_layout(), seed) for seed in (1, 1, 1, 2))
    turned.adjust("siever", "speed", 1000)
    assert turned.set_points["siever", "speed"] == 40
    first, again, turned, other = (run(plant, 20) for plant in (first, again, turned, other))
    assert first == again
    assert entered(first, "feed") == entered(turned, "feed") != entered(other, "feed")
    assert len(entered(turned, "large_belt")) > len(entered(first, "large_belt"))


def test_a_conveyor_delays_and_the_middle_one_carries_every_kind():
    history = run(Plant(read_layout(), seed=0), 60)
    arrived = {item: s.time for s in history for item in s.entered["middle_belt"]}
    delays = [s.time - arrived[item] for s in history for item in s.entered["middle_magnet"]]
    assert set(delays) <= {11, 12, 13}
    assert np.mean(delays) == pytest.approx(12, abs=0.1)
    assert {item.name for item in arrived} == set(read_layout().materials)


def test_a_material_appears_at_its_time_and_the_magnet_takes_it(tmp_path):
    later = ", can = 1.7 }", " }\nchanges = [{ at = 30, rates = { can = 6 } }]"
    layout = read_layout(edited(tmp_path, later))
    history = run(Plant(layout, seed=0), 70)
    assert min(s.time for s in history for i in s.entered["feed"] if i.name == "can") == 30
    metal, rest = (
        [i.name == "can" for i in entered(history, o)] for o in ("middle_metal", "middle_rest")
    )
    assert np.mean(metal) > 0.7 > 0.3 > np.mean(rest)
    without = run(Plant(layout.without({"can"}), seed=0), 40)
    assert "can" not in {item.name for item in entered(without, "feed")}


def test_the_best_set_points_lie_inside_their_ranges_and_move_with_the_feed():
    def best_speed(load):
        def right(speed):
            return sum(
                curves.sieve(s, (0.062, 0.125), speed, load)[i] for i, s in enumerate((0.04, 0.09))
            )

        return max(np.linspace(4, 40, 145), key=right)

    def best_field(load, cans):
        def purity_and_recovery(field):
            recovery, dragged = (curves.magnet(m, 0.015, field, load)[0] for m in (1, 0))
            return recovery + cans * recovery / (cans * recovery + (1 - cans) * dragged)

        return max(np.linspace(0.05, 1, 96), key=purity_and_recovery)

    assert 6 < best_speed(0.3) < best_speed(1.2) - 3 < 30
    assert 0.15 < best_field(0.3, 0.2) < best_field(1.2, 0.2) - 0.05 < 0.9
    assert best_field(0.6, 0.05) < best_field(0.6, 0.5) - 0.05


def test_objects_push_each_other_apart_and_stay_on_the_belt():
    rng = np.random.default_rng(0)
    ball = read_layout().materials["paper_ball"].model_copy(update={"spread": 0})
    placed = belt.Belt(rng).land([Item.draw("ball", ball, rng) for _ in range(50)], second=7)
    below = [(one.along, one.across) for one in placed if not one.on_top]
    assert min(math.dist(a, b) for a, b in combinations(below, 2)) > 0.7 * ball.width
    assert all(0.01 < y < belt.WIDTH - 0.01 and 6.5 < x / belt.SPEED < 8.5 for x, y in below)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("version = 1", "version = 2"), "version is 2"),
        (("version = 1", 'version = "1"'), 'version is "1";'),
        (("delay = 8", "delay = "), r"broken TOML: .*line \d+"),
        (("delay = 8", "delay = 0"), r"nodes\.small_belt.*\.delay"),
        (("delay = 8", "delay = 8\ndealy = 8"), r"nodes\.small_belt.*\.dealy"),
        (("value = 15", "value = 50"), r"nodes\.siever.*\.speed: 50 is not between 4 and 40"),
        (('to = "siever"', 'to = "sieve"'), r"nodes\.feed\.to: .*'sieve'"),
        (("can = 1.7", "tin = 1.7"), r"nodes\.feed\.rates: .*'tin'"),
        (('small = "small_belt"', 'small = "siever"'), "needs a conveyor"),
        (("cup = {", '"=cup" = {'), r"materials\.=cup"),
    ],
)
def test_a_bad_plant_file_names_the_node_and_the_key(tmp_path, change, message):
    with pytest.raises(InputError, match=rf"plant\.toml: .*{message}"):
        read_layout(edited(tmp_path, change))


def test_a_version_1_plant_file_opens_whole_and_runs():
    layout = read_layout(Path(__file__).parents[1] / "stored" / "plant-v1.toml")
    assert sum(isinstance(node, Outlet) for node in layout.nodes.values()) == 6
    fed = entered(run(Plant(layout, seed=0), 20), "feed")
    assert {item.name for item in fed} == {"bottle", "cup", "paper_ball", "paper_roll", "can"}

"""Programs that were written for version 0.1 keep working."""

from pathlib import Path

import pytest

from orthokeep import plant, study, twin
from orthokeep.layout import read_layout
from orthokeep.study.sources import Simulated

WEAR = Path(__file__).parents[2] / "examples" / "twin" / "wear.toml"
STORED = Path(__file__).parents[1] / "stored" / "twin-v1.toml"


@pytest.mark.parametrize(
    ("package", "names"),
    [
        (twin, ["Reading", "Sample", "Status", "Twin", "serve"]),
        (plant, ["simulate"]),
        (study, ["compare", "demo", "run_twin"]),
    ],
    ids=["twin", "plant", "study"],
)
def test_the_released_names_are_there(package, names):
    assert set(names) <= set(package.__all__)
    assert all(callable(getattr(package, name)) for name in names)


def test_a_twin_takes_a_path_or_a_layout():
    plants = STORED, str(STORED), read_layout(STORED)
    first, *others = (twin.Twin(one, advisory=True).step(1) for one in plants)
    assert others == [first, first]


def test_a_layout_can_be_edited_and_simulated_as_the_released_example_does():
    layout = read_layout(WEAR)
    magnet = layout.nodes["magnet"]
    field = magnet.field.model_copy(update={"by_hand": None})
    layout.nodes["magnet"] = magnet.model_copy(update={"wear": None, "field": field})
    source = Simulated(layout, 0)
    source.adjust("magnet", {"field": 0.3})
    source.until(20)
    assert source.plant.set_points["magnet", "field"] == 0.3
    assert sum(source.truth["rest", 3].values()) > 0

import subprocess
import sys
from pathlib import Path

import pytest
from plants import BELT, written

from orthokeep.plant import description
from orthokeep.plant.layout import describe, read_layout
from orthokeep.twin import Twin

EXAMPLES = Path(__file__).parents[2] / "examples" / "twin"
TRUTH = {"rates", "variation", "changes", "fault", "missing", "wear", "by_hand", "counting"}
TRUTH |= {"belt_colour", "light", "shape", "samples", "unknown", "seconds"}


def tables(value):
    """Every table of a plant, however deep."""
    if isinstance(value, description.Table):
        yield value
        value = dict(value)
    for one in value.values() if isinstance(value, dict) else ():
        yield from tables(one)


@pytest.mark.parametrize(
    "path", [description.PAPER, *sorted(EXAMPLES.glob("*.toml"))], ids=lambda path: path.stem
)
def test_a_description_has_all_of_the_file_but_the_truth(path):
    layout = read_layout(path)
    described = describe(layout)
    assert {type(one).__module__ for one in tables(described)} == {description.__name__}
    assert not TRUTH & {key for one in tables(described) for key, _ in one}
    assert described.path == layout.path
    for name, node in layout.nodes.items():
        for whole, part in zip(tables(node), tables(described.nodes[name]), strict=False):
            plain = {k: v for k, v in whole if not any(tables(v)) and k not in TRUTH}
            assert plain.items() <= dict(part).items()


def test_a_twin_that_is_given_a_layout_keeps_only_its_description(tmp_path):
    twin = Twin(read_layout(written(tmp_path, BELT, ("timeout = 5", 'unknown = ["can"]'))))
    for node in twin._nodes.values():
        assert type(node.plant) is description.Description
        assert [*node.plant.materials] == ["cup"]


def test_reading_a_plant_file_does_not_import_the_simulator():
    code = "import sys, orthokeep.plant.layout as one; one.describe(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pymunk", "torch", "orthokeep.plant.simulator"} & set(loaded)

import numpy as np
import pytest

from orthokeep import InputError
from orthokeep.vision import Material, mass_flow

MATERIALS = {"can": Material(0.03), "cup": Material(0.01)}


def counts(frames, slices=1):
    flows = mass_flow(frames, 1000, MATERIALS, slices)
    return [[round(f[n].rate / m.mass / slices) for n, m in MATERIALS.items()] for f in flows]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([("can", (920, 0, 1000, 60))], [("can", (0, 5, 40, 60))], [[1, 0], [0, 0]]),
        ([("cup", (960, 0, 997, 60))], [("can", (2, 5, 80, 60))], [[0, 0], [1, 0]]),
        ([("can", (920, 0, 1000, 60))], [], [[1, 0], [0, 0]]),
        ([("can", (920, 0, 1000, 60))], [("can", (0, 50, 80, 110))], [[1, 0], [1, 0]]),
        ([("can", (860, 0, 960, 60))], [("can", (0, 0, 80, 60))], [[1, 0], [1, 0]]),
        ([("can", (920, 0, 1000, 60))] * 2, [("can", (0, 0, 40, 60))], [[2, 0], [0, 0]]),
    ],
    ids=["cut", "named by its larger half", "sliver missed", "other lane", "apart", "two and one"],
)
def test_an_object_on_the_edge_counts_once(first, second, expected):
    assert counts([first, second]) == expected


@pytest.mark.parametrize("width", [1, 96, 4000])
def test_the_boxes_may_be_in_any_unit(width):
    halves = [(0.92, 0, 1, 0.06), (0, 0.005, 0.04, 0.06)]
    frames = [[("can", tuple(width * side for side in box))] for box in halves]
    assert sum(flow["can"].rate for flow in mass_flow(frames, width, MATERIALS)) == 0.03


def test_slices():
    frames = [[("can", (100, 0, 200, 50)), ("cup", (450, 99, 600, 150))], []]
    assert counts(frames, slices=2) == [[1, 0], [0, 1], [0, 0], [0, 0]]
    assert counts([]) == []


def test_the_uncertainty_matches_the_errors():
    rng, material = np.random.default_rng(0), Material(0.03, 0.006, precision=0.85, recall=0.85)
    real = rng.poisson(8, 2000)
    seen = rng.binomial(real, 0.85) + rng.poisson(8 * 0.15, 2000)
    frames = ([("can", (400, 0, 500, 50))] * count for count in seen)
    rates, deviations = np.array([f["can"] for f in mass_flow(frames, 1000, {"can": material})]).T
    errors = rates - rng.normal(0.03 * real, 0.006 * np.sqrt(real))
    assert errors.std() == pytest.approx(np.sqrt(np.mean(deviations**2)), rel=0.15)


def test_a_class_with_no_mass_is_refused():
    with pytest.raises(InputError, match="'bottle'"):
        counts([[("bottle", (0, 0, 1, 1))]])

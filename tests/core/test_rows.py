import numpy as np
import pytest

from orthokeep.core.memory.statistics import TEMPERATURE, Head, RunningStatistics
from orthokeep.vision.learning.fitted_rows import fitted_rows, minimised


@pytest.mark.parametrize("free", [[False, False, True], [True, False, True], [True] * 3])
def test_fitted_rows_name_objects_as_the_gaussians_do_and_the_others_stay(free):
    normal = np.random.default_rng(0).standard_normal
    means, mixing, classes = 2 * normal((3, 8)), normal((8, 8)) / 2, np.arange(900) % 3
    objects, free = means[classes] + normal((900, 8)) @ mixing, np.array(free)
    running = RunningStatistics(3, 8)
    running.add(objects, classes)
    before = Head(*((part.T * ~free).T for part in running.solved()))
    odds = Head(*(TEMPERATURE * part for part in running.solved()))
    after = fitted_rows(before, free, running.statistics(), odds)
    assert np.array_equal(after.weight[~free], before.weight[~free])
    assert (after(objects).argmax(1) == odds(objects).argmax(1)).mean() > 0.98


def test_lbfgs_finds_the_floor_of_a_narrow_valley():
    rng = np.random.default_rng(0)
    mixing, target = rng.standard_normal((30, 10)) * np.geomspace(1, 30, 10), rng.random(30)

    def loss(point):
        return np.square(mixing @ point - target).sum() / 2, (mixing @ point - target) @ mixing

    wanted = np.linalg.lstsq(mixing, target, rcond=None)[0]
    np.testing.assert_allclose(minimised(loss, np.zeros(10), 60), wanted, atol=1e-6)

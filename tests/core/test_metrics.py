import pytest

from orthokeep import metrics


def test_forgetting_is_the_mean_fall_from_each_tasks_best():
    scores = [[0.9, 0.5], [0.8, 0.7], [0.6, 0.8]]
    assert metrics.forgetting(scores) == pytest.approx((0.3 - 0.1) / 2)
    assert metrics.stability(scores) == pytest.approx(0.9)


def test_plasticity_is_the_score_at_convergence_over_its_rounds():
    curve = [0.2, 0.7, 0.77, 0.8, 0.6]
    assert metrics.convergence(curve) == 3
    assert metrics.plasticity(curve) == pytest.approx(0.77 / 3)

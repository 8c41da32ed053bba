import pytest

from orthokeep import InputError, accuracy_matrix, forgetting, plasticity, stability


def test_the_matrix_scores_every_task_after_each_one():
    learned = []
    matrix = accuracy_matrix("abc", learned.append, lambda task: task in learned[-2:])
    assert matrix == [[1, 0, 0], [1, 1, 0], [0, 1, 1]]


def test_forgetting_is_the_mean_fall_from_each_tasks_best_since_it_was_learned():
    matrix = [[0.8, 0.95, 0.0], [0.9, 0.7, 0.0], [0.6, 0.8, 0.5]]
    triangle = [row[: index + 1] for index, row in enumerate(matrix)]
    assert forgetting(matrix) == forgetting(triangle) == pytest.approx((0.3 - 0.1) / 2)
    assert stability(matrix) == pytest.approx(0.9)


def test_plasticity_is_the_score_at_convergence_over_its_rounds():
    assert plasticity([0.2, 0.7, 0.77, 0.8, 0.6]) == pytest.approx(0.77 / 3)


def test_too_few_scores_are_refused():
    with pytest.raises(InputError, match="two tasks"):
        forgetting([[0.9]])
    with pytest.raises(InputError, match="one round"):
        plasticity([])

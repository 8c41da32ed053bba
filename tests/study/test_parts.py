import math

import pytest
import torch

from orthokeep.study.comparison import advice, costs, runs, tuning
from orthokeep.study.comparison.methods import make_method
from orthokeep.study.comparison.task import make_task
from orthokeep.vision.data import DataSet, class_names
from orthokeep.vision.models.inference.features import FeatureCache
from orthokeep.vision.models.model import Model

RATES = {"locating": 0.003, "naming": 0.01}


@pytest.mark.parametrize("kind", ["mixed", "new"])
@pytest.mark.parametrize("folder", [".", "train"])
def test_the_parts_of_a_task_share_no_image(scenes, kind, folder):
    task = make_task(DataSet(scenes / folder), "cross", kind, None, seed=0)
    images = [s.image for s in task.old + task.stream + task.validation + task.test]
    assert len(set(images)) == len(images)
    assert class_names(task.old) == ["bar", "disc"]
    assert class_names(task.stream) == (["cross"] if kind == "new" else ["bar", "cross", "disc"])


def test_a_task_uses_the_test_split_beside_trainval(scenes):
    data = DataSet(scenes)
    data.splits["trainval"] = data.splits.pop("train")
    assert make_task(data, "cross", "new", None, seed=0).test == data.testing()


def test_a_task_with_few_old_images_is_flagged(scenes):
    with pytest.warns(UserWarning, match=r"only \d+ images without 'cross'"):
        make_task(DataSet(scenes), "cross", "mixed", 190, seed=0)


def test_tuning_climbs_to_the_best_point_of_its_grid():
    wanted, trials = {"locating": 0.03, "naming": 0.1, "damping": 1.0}, []

    def score(knobs):
        trials.append(knobs)
        return -sum(math.log(knobs[key] / value) ** 2 for key, value in wanted.items())

    assert tuning.tune({"locating": 0.01, "naming": 0.01, "damping": 1.0}, score, -99) == wanted
    assert len(trials) <= tuning.MOST_TRIALS


def test_tuning_leaves_a_plateau_of_rates_that_are_too_large():
    def score(knobs):
        return 0.1 if knobs["naming"] > 5e-4 else 0.5 + 1000 * knobs["naming"]

    assert tuning.tune({"locating": 0.01, "naming": 0.01}, score, 0.5)["naming"] == 3e-4


def test_the_advice_follows_validation_within_the_budget():
    def result(validation_f1, f1, nbytes):
        return {"validation_f1": validation_f1, "f1": f1, "cost": {"bytes": nbytes}}

    methods = {
        "auto": result(0.80, 0.99, 80),
        "fisher": result(0.805, 0.1, 30),
        "full": result(0.85, 0.1, 900),
        "sgd": result(0.90, 0.99, 0),
    }
    assert [advice.choose(methods, b, 0.5) for b in (10, 50, 100, 1000)] == [
        None,
        "fisher",
        "auto",
        "full",
    ]
    assert advice.choose(methods, 1000, before=0.86) is None


@pytest.fixture
def make(basic, scenes, tmp_path):
    base = Model.load(basic, torch.device("cpu"))
    task = make_task(DataSet(scenes), "cross", "new", 40, seed=0)

    def make(name):
        method = make_method(name, base, task, 50_000, tmp_path)
        method.task = task
        return method

    with FeatureCache(varied=False):
        yield make


def after_learning(method, knobs):
    learner = method.learner(knobs)
    assert runs.learn_all(learner, method.task, "")
    return learner.adapter


def old_f1(method, knobs):
    scores = runs.validated(after_learning(method, knobs), method.task)["classes"]
    return (scores["bar"]["f1"] + scores["disc"]["f1"]) / 2


def test_sgd_forgets_where_the_default_and_replay_do_not(make):
    replay, rates = make("replay"), RATES | {"naming": 0.02}
    assert old_f1(make("sgd"), rates) < 0.8
    assert old_f1(make("auto"), {}) > max(0.9, old_f1(make("unprotected"), {}))
    assert old_f1(replay, rates) > 0.8
    assert 45_000 < sum(s.image.stat().st_size for s in replay.kept) < replay.nbytes <= 50_000


def test_the_output_baseline_moves_only_the_new_row(make):
    method = make("output")
    before, after = (
        d.state_dict() for d in (method.learner(RATES).adapter, after_learning(method, RATES))
    )
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert moved == {"classifier.weight", "classifier.bias"}
    assert torch.equal(before["classifier.weight"][:2], after["classifier.weight"][:2])


def test_a_stronger_ewc_penalty_moves_the_weights_less(make):
    method = make("ewc")
    start = method.base.adapter.locator.tower[0].weight
    weak, strong = (
        (after_learning(method, RATES | {"strength": s}).locator.tower[0].weight - start).norm()
        for s in (1e-4, 100)
    )
    assert strong < weak / 2


def test_the_operations_include_the_projection(make):
    lowrank, sgd = make("lowrank"), make("sgd")
    own, plain = (
        costs.measure(m.learner(m.start), sgd.learner(RATES), m.task.stream[:1])
        for m in (lowrank, sgd)
    )
    # Two passes over the basis, at two operations for each four-byte number.
    assert own["operations"] - plain["operations"] == pytest.approx(own["bytes"], rel=0.02)

"""One contract, over every method."""

import copy

import pytest
import torch
from dense import (
    METHODS,
    assert_projects_as,
    columns,
    curvature,
    projector,
    random_gradients,
    squared_error,
    task_for,
)
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orthokeep import InputError, load, remember
from orthokeep.core.memory import method_names

every_method = pytest.mark.parametrize("method", METHODS)


def network(seed=0, bias=True, outputs=3):
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, 3, 3, 2, 1, bias=bias), nn.Tanh(), nn.Flatten(), nn.Linear(12, outputs)
    return nn.Sequential(*layers).double()


def in_batches(task, size):
    return list(zip(*(part.split(size) for part in task), strict=True))


def test_every_method_has_a_reference():
    assert sorted(METHODS) == method_names.NAMES


@every_method
@given(
    seed=st.integers(0, 1000),
    samples=st.lists(st.sampled_from([1, 2, 7, 14]), min_size=1, max_size=2),
    batch=st.integers(1, 5),
    bias=st.booleans(),
    key=st.sampled_from(["alpha", "damping"]),
    shift=st.sampled_from([0.01, 0.3, 10.0]),
)
def test_equals_the_dense_formula(method, seed, samples, batch, bias, key, shift):
    model, memory = network(seed, bias), None
    tasks = [task_for(model, count, 2, 4, 4, seed=seed + i) for i, count in enumerate(samples)]
    for task in tasks:
        options = {"previous": memory} if memory else {"method": method, key: shift}
        memory = remember(model, in_batches(task, batch), squared_error, **options)
    for name in ("0", "3"):
        matrix = curvature(method, model, name, tasks, equal_trace=key == "damping")
        assert_projects_as(memory, model, name, projector(method, matrix, shift))


@pytest.mark.parametrize("samples", [5, 80])
def test_full_is_equation_1_as_written(samples):
    model = network()
    task = task_for(model, samples, 2, 4, 4)
    a = columns(model, "0", task)
    p = torch.eye(len(a)) - a @ torch.linalg.inv(a.T @ a + 0.5 * torch.eye(samples)) @ a.T
    assert_projects_as(
        remember(model, [task], squared_error, method="full", alpha=0.5), model, "0", p
    )


@pytest.mark.parametrize(("method", "option"), [("lowrank", {"rank": 3}), ("neig", {"omega": 2.0})])
def test_a_methods_own_setting(method, option):
    model = network()
    task = task_for(model, 20, 2, 4, 4)
    memory = remember(model, [task], squared_error, method=method, alpha=0.1, **option)
    matrix = curvature(method, model, "0", [task], equal_trace=False)
    assert_projects_as(memory, model, "0", projector(method, matrix, 0.1, **option))


def test_lowrank_streams_many_samples_to_the_same_result():
    model = nn.Sequential(nn.Linear(7, 2)).double()  # 16 parameters: twice the rank holds them all
    task = task_for(model, 900, 7)
    memory = remember(model, in_batches(task, 50), squared_error, method="lowrank", rank=8)
    matrix = curvature("lowrank", model, "0", [task], equal_trace=True)
    assert_projects_as(memory, model, "0", projector("lowrank", matrix, 0.05, rank=8))


@every_method
def test_float32_is_close_to_float64(method):
    model = network()
    task = task_for(model, 9, 2, 4, 4)
    single = copy.deepcopy(model).float()
    memory = remember(single, [[part.float() for part in task]], squared_error, method=method)
    matrix = curvature(method, model, "0", [task], equal_trace=True)
    assert_projects_as(memory, single, "0", projector(method, matrix, 0.05), tolerance=1e-4)


@every_method
def test_a_perfect_fit_leaves_everything_free_and_says_so(method):
    model = network()
    x, _ = task_for(model, 4, 2, 4, 4)
    with pytest.warns(UserWarning, match=r"0\.weight and 0\.bias, 3\.weight .* is empty"):
        memory = remember(model, [(x, model(x).detach())], squared_error, method=method)
    gradients, gain = random_gradients(model), 1.5 if method == "neig" else 1
    torch.testing.assert_close(
        memory.project(gradients), {k: gain * g for k, g in gradients.items()}
    )


@every_method
def test_project_leaves_its_argument_and_survives_a_file(method, tmp_path):
    model = network()
    memory = remember(model, [task_for(model, 6, 2, 4, 4)], squared_error, method=method)
    memory.save(tmp_path / "memory.safetensors")
    loaded, gradients = load(tmp_path / "memory.safetensors"), random_gradients(model)
    before = copy.deepcopy(gradients)
    torch.testing.assert_close(loaded.project(gradients), memory.project(gradients))
    torch.testing.assert_close(gradients, before, atol=0, rtol=0)
    assert (loaded.method, loaded.nbytes) == (method, memory.nbytes)


@every_method
def test_previous_is_not_changed(method):
    model = network()
    first = remember(model, [task_for(model, 6, 2, 4, 4)], squared_error, method=method)
    gradients = random_gradients(model)
    before = first.project(gradients)
    remember(model, [task_for(model, 6, 2, 4, 4, seed=1)], squared_error, previous=first)
    torch.testing.assert_close(first.project(gradients), before, atol=0, rtol=0)


@every_method
def test_a_grown_head(method):
    model, grown = network(), network(outputs=5)
    task = task_for(model, 6, 2, 4, 4)
    memory = remember(model, [task], squared_error, method=method, damping=1e-6)
    gradients = random_gradients(grown)
    projected = memory.project(gradients)
    old_rows = memory.project({key: g[:3] for key, g in gradients.items()})
    torch.testing.assert_close(projected["3.weight"][:3], old_rows["3.weight"])
    if method in ("input", "kronecker"):
        outputs = model[:3](task[0]) @ projected["3.weight"][3:].T + projected["3.bias"][3:]
        assert outputs.abs().max() < 1e-3 < projected["3.weight"][3:].abs().max()
    else:
        gain = 1.5 if method == "neig" else 1
        torch.testing.assert_close(projected["3.weight"][3:], gain * gradients["3.weight"][3:])

    new_task = task_for(grown, 30, 2, 4, 4, seed=1)
    both = remember(grown, [new_task], squared_error, previous=memory)
    assert both.project(gradients)["3.weight"][3:].norm() < 0.9 * projected["3.weight"][3:].norm()


@pytest.mark.parametrize("shape", [(2, 12), (3, 13), (4, 11), (36,)])
def test_any_other_change_of_shape_is_refused(shape):
    model = network()
    memory = remember(model, [task_for(model, 6, 2, 4, 4)], squared_error)
    with pytest.raises(InputError, match=r"3\.weight has shape"):
        memory.project({"3.weight": torch.zeros(shape)})

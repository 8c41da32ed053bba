import pytest
import torch
from dense import assert_projects_as, curvature, positions, projector, squared_error, task_for
from torch import nn

from orthokeep import InputError, load, remember
from orthokeep.memory.memory import header_of, states_of

TRUNCATING = ["fisher", "lowrank", "input", "kronecker"]


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 6)).double()


@pytest.fixture
def task(model):
    return task_for(model, 40, 12)


@pytest.mark.parametrize("method", TRUNCATING)
@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.9])
def test_a_budget_caps_the_memory_over_several_tasks(model, task, method, fraction, tmp_path):
    budget = int(fraction * remember(model, [task], squared_error, method=method).nbytes)
    with pytest.warns(UserWarning, match=r"truncated from [\d,]+ to [\d,]+ bytes"):
        first = remember(model, [task], squared_error, method=method, budget=budget)
    with pytest.warns(UserWarning, match="truncated"):
        second = remember(model, [task_for(model, 40, 12, seed=1)], squared_error, previous=first)
    second.save(tmp_path / "memory")
    assert 0.6 * budget < first.nbytes <= budget
    assert 0.6 * budget < load(tmp_path / "memory").nbytes <= budget
    held = [t for state in states_of(second).values() for t in state.tensors().values()]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) <= budget


def with_flat_tail(matrix, kept):
    values, vectors = torch.linalg.eigh(matrix)
    values[: len(values) - kept] = values[: len(values) - kept].mean()
    return (vectors * values @ vectors.T).contiguous()


@pytest.mark.parametrize(
    ("method", "budget"), [("fisher", 600), ("input", 900), ("kronecker", 1400)]
)
def test_what_is_dropped_shares_its_mean_eigenvalue(model, task, method, budget):
    with pytest.warns(UserWarning, match="truncated"):
        memory = remember(model, [task], squared_error, method=method, alpha=2.0, budget=budget)
    state, (x, d) = states_of(memory)["0"], positions(model, "0", task)
    if method == "fisher":
        matrix = curvature(method, model, "0", [task], equal_trace=False)
        matrix = with_flat_tail(matrix, len(state.places))
    elif method == "input":
        c = with_flat_tail(x.T * d.square().sum(1) @ x, state.values.shape[1])
        matrix = torch.kron(torch.eye(9), c)
    else:
        c = with_flat_tail(x.T @ x, state.input_values.shape[1])
        matrix = torch.kron(with_flat_tail(d.T @ d, state.output_values.shape[1]), c) / len(x)
    assert_projects_as(memory, model, "0", projector(method, matrix, 2.0))


@pytest.mark.parametrize("method", ["full", "neig"])
def test_exact_methods_refuse_and_give_the_size(model, task, method):
    size = remember(model, [task], squared_error, method=method).nbytes
    assert remember(model, [task], squared_error, method=method, budget=size).nbytes == size
    with pytest.raises(InputError, match=f"needs at least {size:,}"):
        remember(model, [task], squared_error, method=method, budget=size - 1)


def test_an_impossible_budget_gives_the_least_that_works(model, task):
    with pytest.raises(InputError, match="needs at least 16;"):
        remember(model, [task], squared_error, budget=15)
    with pytest.warns(UserWarning, match="truncated"):
        assert remember(model, [task], squared_error, budget=16).nbytes == 16


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 8_000_000),
        ({"method": "input"}, None),
        ({"budget": "1.5 mb"}, 1_500_000),
        ({"budget": "2MiB"}, 2 * 2**20),
        ({"budget": "50000"}, 50_000),
    ],
)
def test_spellings_and_defaults(model, task, options, expected):
    memory = remember(model, [task], squared_error, **options)
    assert header_of(memory).settings.budget == expected

from collections import OrderedDict

import pytest
import torch
import zoo
from dense import (
    assert_projects_as,
    budget_for,
    curvature,
    positions,
    projector,
    random_gradients,
    squared_error,
    task_for,
)
from torch import nn

from orthokeep import InputError, load, remember
from orthokeep.core.capture import thinning
from orthokeep.core.memory import ram
from orthokeep.core.memory.memory import header_of, states_of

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
    room = int(fraction * remember(model, [task], squared_error, method=method).nbytes)
    budget = budget_for(room, model, task, method)
    with pytest.warns(UserWarning, match=r"truncated from [\d,]+ to [\d,]+ bytes"):
        first = remember(model, [task], squared_error, method=method, budget=budget)
    with pytest.warns(UserWarning, match="truncated"):
        second = remember(model, [task_for(model, 40, 12, seed=1)], squared_error, previous=first)
    second.save(tmp_path / "memory")
    assert 0.6 * room < first.nbytes <= room
    assert 0.6 * room < load(tmp_path / "memory").nbytes <= room
    assert (tmp_path / "memory").stat().st_size <= budget
    held = [t for state in states_of(second).values() for t in state.tensors().values()]
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) <= room


def with_flat_tail(matrix, kept):
    values, vectors = torch.linalg.eigh(matrix)
    values[: len(values) - kept] = values[: len(values) - kept].mean()
    return (vectors * values @ vectors.T).contiguous()


@pytest.mark.parametrize(("method", "room"), [("fisher", 600), ("input", 900), ("kronecker", 1400)])
def test_what_is_dropped_shares_its_mean_eigenvalue(model, task, method, room):
    budget = budget_for(room, model, task, method)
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
    least = budget_for(size, model, task, method)
    assert remember(model, [task], squared_error, method=method, budget=least).nbytes == size
    with pytest.raises(InputError, match=f"needs at least {least:,}"):
        remember(model, [task], squared_error, method=method, budget=least - 1)


def test_an_impossible_budget_gives_the_least_that_works(model, task):
    least = budget_for(16, model, task)
    with pytest.raises(InputError, match=f"needs at least {least:,};"):
        remember(model, [task], squared_error, budget=least - 1)
    with pytest.warns(UserWarning, match="truncated"):
        assert remember(model, [task], squared_error, budget=least).nbytes == 16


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


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("method", TRUNCATING)
def test_ten_tasks_stay_inside_the_budget(model, method):
    model, memory = model.float(), None
    for seed in range(10):
        task = task_for(model, 20, 12, seed=seed)
        budget = budget_for(300, model, task, method)
        memory = remember(
            model, [task], squared_error, method=method, budget=budget, previous=memory
        )
        assert 0 < memory.nbytes <= 300


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", TRUNCATING)
def test_16_bits_come_before_truncating_and_change_little(model, method):
    model = model.float()
    task = task_for(model, 40, 12)
    whole = remember(model, [task], squared_error, method=method)
    budget = budget_for(whole.nbytes * 2 // 3, model, task, method)
    small = remember(model, [task], squared_error, method=method, budget=budget)
    gradients = random_gradients(model)
    torch.testing.assert_close(
        small.project(gradients), whole.project(gradients), atol=5e-3, rtol=0
    )


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("fraction", [0.3, 0.6])
@pytest.mark.parametrize("method", ["lowrank", "input", "kronecker"])
def test_a_16_bit_basis_never_turns_a_step_uphill(method, fraction, monkeypatch):
    """The strongest directions are to be shrunk to far less than 16 bits resolve."""
    monkeypatch.setattr("orthokeep.core.memory.projectors.has_bfloat16", lambda _: False)
    model = wide()
    x, y = task_for(model, 100, 40)
    x[:, :8] *= 10
    task, options = (x @ torch.linalg.qr(torch.randn(40, 40)).Q, y), {"method": method}
    whole = remember(model, [task], squared_error, **options)
    options["budget"] = budget_for(int(fraction * whole.nbytes), model, task, method)
    small = remember(model, [task], squared_error, damping=1e-4, **options)
    units = torch.eye(80).view(80, 2, 40)
    matrix = torch.stack([small.project({"weight": unit})["weight"].flatten() for unit in units])
    assert torch.linalg.eigvalsh(matrix.double())[0] > 0


def test_bytes_go_to_the_layer_whose_directions_hold_more():
    """Both layers are alike, but the first one's inputs lie near a plane."""
    model = zoo.Net(lambda n, x: n.flat(x[:, 0]) + n.round(x[:, 1]), flat=wide(), round=wide())
    x, y = task_for(model, 500, 2, 40)
    x[:, 0, 2:] *= 0.01
    budget = budget_for(1000, model, (x, y))
    with pytest.warns(UserWarning, match="truncated"):
        states = states_of(remember(model, [(x, y)], squared_error, budget=budget))
    assert states["flat"].values.shape[1] == 2
    assert states["round"].values.shape[1] > 5


def wide(inputs=40):
    return nn.Linear(inputs, 2, bias=False)


@pytest.mark.parametrize("method", ["input", "kronecker"])
def test_a_covariance_too_wide_for_the_budget_is_sketched_exactly_if_its_rank_fits(method):
    model = wide(600).double()
    batches, gradients = (
        [task_for(model, 10, 600, seed=s) for s in range(3)],
        random_gradients(model),
    )
    whole = remember(model, batches, squared_error, method=method)
    sketched = remember(model, batches, squared_error, method=method, budget="200kB")
    torch.testing.assert_close(sketched.project(gradients), whole.project(gradients))


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_sample_of_the_positions_gives_nearly_the_same_memory(monkeypatch):
    model = nn.Conv2d(7, 3, 3)
    x, y = task_for(model, 500, 7, 14, 14)
    batches, gradients = [(x.cumsum(3), y)], random_gradients(model)
    everywhere = remember(model, batches, squared_error, budget=7000).project(gradients)["weight"]
    monkeypatch.setattr(thinning, "_EXACT_NUMBERS", 0)
    thinned = remember(model, batches, squared_error, budget=7000).project(gradients)["weight"]
    assert 0 < (thinned - everywhere).norm() < 0.1 * everywhere.norm()


@pytest.mark.parametrize(
    ("method", "way_out"),
    [("full", "lower `samples` from 4,000"), ("fisher", 'use method="auto"'), ("input", "budget")],
)
def test_what_would_not_fit_in_ram_is_refused_at_the_first_batch(method, way_out, monkeypatch):
    monkeypatch.setattr(ram, "available", lambda device: 100_000)
    model, read = nn.Sequential(nn.Linear(300, 100)), []

    def loss(model, batch):
        read.append(batch)
        return squared_error(model, batch)

    with pytest.raises(
        InputError, match=rf"needs about [\d.]+ .B of RAM, and 100.0 KB .*{way_out}"
    ):
        remember(model, [task_for(model, 4, 300)] * 1000, loss, method=method)
    assert len(read) == 1


def test_full_keeps_a_linear_layer_as_factors():
    model = nn.Linear(300, 200)
    memory = remember(model, [task_for(model, 10, 300)], squared_error, method="full")
    assert memory.nbytes < 1.1 * 4 * 10 * (300 + 200)


@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize("method", TRUNCATING)
def test_the_file_fits_whatever_the_names_and_settings(method, tmp_path):
    model = nn.Sequential(OrderedDict({'"層\\' * 40: nn.Linear(30, 30)}))
    task = task_for(model, 40, 30)
    budget = budget_for(200, model, task, method)
    options = {"method": method, "budget": budget, "alpha": 1e-7 / 3, "samples": 10**18}
    remember(model, [task], squared_error, **options).save(tmp_path / "memory")
    assert (tmp_path / "memory").stat().st_size <= budget


def test_bfloat16_products_stay_close_to_float32_ones(monkeypatch):
    model = nn.Linear(60, 5)
    task, gradients = task_for(model, 100, 60), random_gradients(model)
    with pytest.warns(UserWarning, match="truncated"):
        memory = remember(model, [task], squared_error, budget=4000)
    found = []
    for native in (False, True):
        monkeypatch.setattr("orthokeep.core.memory.projectors.has_bfloat16", lambda _, n=native: n)
        found.append(memory.project(gradients)["weight"])
    assert 0 < (found[0] - found[1]).norm() < 0.01 * found[0].norm()

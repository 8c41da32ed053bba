"""A few faulty samples must not leave the others without protection."""

import pytest
import torch
from dense import METHODS, squared_error
from torch import nn
from torch.optim import SGD

from orthokeep import InputError, Memory, load, protect, remember
from orthokeep.core.memory.memory import header_of, states_of


def readings(count=200):
    model, x = nn.Linear(12, 2), torch.randn(count, 4) @ torch.randn(4, 12)
    return model, x, model(x).detach() + 0.1 * torch.randn(count, 2).sign()


def let_through(memory, x):
    """The share that is left of a step which would change the outputs on `x`."""
    step = {"weight": x[-2:], "bias": torch.ones(2)}
    return float(memory.project(step)["weight"].norm() / step["weight"].norm())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("size", "faulty"), [(200, [0]), (1, [0, 150]), (16, [3, 4, 90, 91, 92])])
def test_faulty_readings_leave_the_protection_and_are_reported(method, size, faulty):
    model, x, y = readings()
    clean = remember(model, [(x, y)], squared_error, method=method)
    x[faulty, 0] = -9999
    batches = zip(x.split(size), y.split(size), strict=True)
    with pytest.warns(UserWarning, match=r"scaled down.*batches are: 1\b"):
        memory = remember(model, batches, squared_error, method=method)
    assert let_through(memory, x) < 2 * let_through(clean, x) + 0.05


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_faulty_sequence_among_layers_that_are_called_twice(batch_first):
    model, x, y = readings(400)
    x, y = x.view(40, 10, 12), y.view(40, 10, 2)
    x[7, :, 0] = -9999

    def loss(model, batch):
        inputs = batch[0] if batch_first else batch[0].transpose(0, 1)
        outputs = (model(inputs) + model(inputs)) / 2
        return (
            ((outputs if batch_first else outputs.transpose(0, 1)) - batch[1]).square().sum((1, 2))
        )

    with pytest.warns(UserWarning, match="scaled down"):
        assert let_through(remember(model, [(x, y)], loss), x[0]) < 0.3


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_faulty_sample_among_positions_that_are_thinned(monkeypatch):
    monkeypatch.setattr("orthokeep.core.capture.thinning._EXACT_NUMBERS", 0)
    model, x = nn.Linear(80, 2), torch.randn(20, 500, 4) @ torch.randn(4, 80)
    y = model(x).detach() + 0.1
    x[7, :, 0] = -9999
    with pytest.warns(UserWarning, match="scaled down"):
        memory = remember(model, [(x, y)], squared_error, budget=5000)
    assert let_through(memory, x[0]) < 0.3


def test_an_input_whose_square_overflows(tmp_path):
    model, x, _ = readings()
    x[0, 0] = 1e20
    with pytest.warns(UserWarning, match="scaled down"):
        remember(model, [x]).save(tmp_path / "memory")
    assert let_through(load(tmp_path / "memory"), x) < 0.3
    with pytest.raises(InputError, match="too large"):  # Among so few, it is no outlier.
        remember(model, [x[:2]])


def test_a_file_is_not_replaced_by_one_that_would_not_load(tmp_path):
    model, x, _ = readings()
    memory, path = remember(model, [x]), tmp_path / "memory"
    memory.save(path)
    good, states = path.read_bytes(), states_of(memory)
    states[""].values[0, 0] = torch.inf
    with pytest.raises(InputError, match=r"memory: not written, since .*values is not finite"):
        Memory(header_of(memory), states).save(path)
    assert path.read_bytes() == good


def test_protect_names_the_layers_whose_stored_memory_is_empty(tmp_path):
    model, x, _ = readings()
    with pytest.warns(UserWarning, match="weight and bias is zero"):
        remember(model, [(x, model(x).detach())], squared_error).save(tmp_path / "memory")
    with pytest.warns(UserWarning, match="not protected: weight and bias"):
        protect(SGD(model.parameters()), model, load(tmp_path / "memory"))

import copy
import subprocess
import sys

import pytest
import torch
from dense import random_gradients, squared_error, task_for
from torch import nn

from orthokeep import InputError, remember


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def assert_same(first, second, model):
    gradients = random_gradients(model)
    torch.testing.assert_close(first.project(gradients), second.project(gradients))


def test_the_model_is_left_as_found_and_runs_as_in_evaluation():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5, affine=False), nn.Dropout())
    task = task_for(model, 8, 4)
    squared_error(model, task).sum().backward()
    state, gradient, modes = copy.deepcopy(model.state_dict()), model[0].weight.grad.clone(), []

    def loss(model, batch):
        modes.append(model.training)
        return squared_error(model, batch)

    with torch.no_grad():
        in_training = remember(model, [task], loss)
    assert modes == [True]
    assert all(module.training and not module._forward_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(model[0].weight.grad, gradient)
    assert_same(in_training, remember(model.eval(), [task], loss), model)


@pytest.mark.parametrize("method", ["full", "input", "kronecker"])
def test_samples_stops_inside_a_batch(model, method):
    x, y = task_for(model, 8, 4)
    batches = iter([(x[:4], y[:4]), (x[4:], y[4:]), "not read"])
    memory = remember(model, batches, squared_error, method=method, samples=6)
    assert next(batches) == "not read"
    assert_same(memory, remember(model, [(x[:6], y[:6])], squared_error, method=method), model)


def test_a_scalar_loss_is_one_sample_and_one_warning(model):
    batches = [task_for(model, 4, 4, seed=seed) for seed in range(3)]
    with pytest.warns(UserWarning, match='reduction="none"') as caught:
        memory = remember(model, batches, lambda m, b: squared_error(m, b).sum(), method="full")
    assert [warning.filename for warning in caught] == [__file__]
    sums = remember(model, batches, lambda m, b: squared_error(m, b).sum()[None], method="full")
    assert_same(memory, sums, model)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, b: squared_error(m, b) / 0, "loss is not finite in batch 1"),
        (lambda m, b: (m(b[0]) * 0).sqrt().sum(1), "gradient of 0 is not finite"),
        (lambda m, b: m(b[0]), r"one value for each sample, not the shape \[3, 2\]"),
        (lambda m, b: 1.0, "must return a tensor"),
        (lambda m, b: squared_error(m, b).detach(), "does not depend on any trainable"),
    ],
)
def test_a_bad_loss(model, loss, message):
    with pytest.raises(InputError, match=message):
        remember(model, [task_for(model, 3, 4)], loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "owm"}, "'owm' is not one of auto, fisher"),
        ({"budget": "lots"}, "budget"),
        ({"budget": "1e6"}, "budget"),
        ({"budget": "1,5MB"}, "budget"),
        ({"budget": -1}, "budget"),
        ({"damping": 0}, "damping"),
        ({"alpha": float("nan")}, "alpha"),
        ({"alpha": 1, "damping": 1}, "not both"),
        ({"method": "full", "rank": 3}, "rank is a setting of lowrank"),
    ],
)
def test_bad_settings(model, options, message):
    with pytest.raises(InputError, match=message):
        remember(model, [task_for(model, 3, 4)], squared_error, **options)


@pytest.mark.parametrize("options", [{"method": "full"}, {"alpha": 1.0}])
def test_settings_that_contradict_previous(model, options):
    batches = [task_for(model, 3, 4)]
    with pytest.raises(InputError, match="previous"):
        remember(
            model,
            batches,
            squared_error,
            previous=remember(model, batches, squared_error),
            **options,
        )


def test_no_samples(model):
    with pytest.raises(InputError, match="no samples"):
        remember(model, [], squared_error)


def test_an_unknown_gradient_is_refused(model):
    memory = remember(model, [task_for(model, 3, 4)], squared_error)
    with pytest.raises(InputError, match=r"no parameter module\.0\.weight"):
        memory.project({"module.0.weight": model[0].weight})


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import orthokeep.cli, orthokeep.vision, orthokeep.plant", {"torch"}),
        ("from orthokeep import *", {"torchvision", "timm", "PIL", "supervision", "pymunk"}),
    ],
)
def test_names_load_lazily(code, absent):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "orthokeep" in loaded
    assert absent.isdisjoint(loaded)


@pytest.mark.parametrize("method", ["input", "full", "fisher"])
def test_autocast_inside_or_around_it_and_batches_that_are_dicts(model, method):
    x, y = task_for(model, 3, 4)
    exact, gradients = (
        remember(model, [(x, y)], squared_error, method=method),
        random_gradients(model),
    )

    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return squared_error(model, (batch["x"], batch["y"]))

    inside = remember(model, [{"x": x, "y": y}], loss, method=method)
    with torch.autocast("cpu", torch.bfloat16):
        around = remember(model, [(x, y)], squared_error, method=method)
    for memory in (inside, around):
        assert memory.nbytes == exact.nbytes
        torch.testing.assert_close(
            memory.project(gradients), exact.project(gradients), atol=0.05, rtol=0
        )

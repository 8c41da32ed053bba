import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from dense import METHODS, squared_error, task_for
from torch import nn
from torch.optim import LBFGS, SGD, Adam, AdamW

from orthokeep import InputError, protect, remember, unprotect


def descend(model, optimizer, loss, steps, schedule=None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).mean().backward()
        optimizer.step()
        if schedule:
            schedule.step()


@pytest.mark.parametrize("method", METHODS)
def test_forgetting_without_protect_and_none_with_it(method):
    """The second task shows the first one's features too, but there they mean the opposite."""
    labels = torch.arange(200) % 2
    cue = (2 * labels - 1)[:, None] * torch.ones(4)
    old = torch.cat([cue + 0.3 * torch.randn(200, 4), torch.zeros(200, 4)], 1), labels
    new = torch.cat([-cue, cue], 1) + 0.1 * torch.randn(200, 8), labels

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def accuracy(model, batch):
        return (model(batch[0]).argmax(1) == batch[1]).float().mean()

    model = nn.Sequential(nn.Linear(8, 200), nn.Tanh(), nn.Linear(200, 2))
    descend(model, SGD(model.parameters(), 0.02), lambda m: loss(m, old), 30)
    memory = remember(model, [old], loss, method=method, damping=1e-3)
    plain = copy.deepcopy(model)
    descend(plain, SGD(plain.parameters(), 0.05), lambda m: loss(m, new), 300)
    descend(
        model, protect(SGD(model.parameters(), 0.05), model, memory), lambda m: loss(m, new), 300
    )
    assert accuracy(plain, new) == accuracy(model, new) == 1
    assert accuracy(plain, old) < 0.5
    assert accuracy(model, old) == 1


@pytest.mark.parametrize("method", ["full", "lowrank", "neig", "input", "kronecker"])
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda p: SGD(p, 0.05), id="SGD"),
        pytest.param(lambda p: SGD(p, 0.02, momentum=0.9), id="momentum"),
        pytest.param(lambda p: Adam(p, 0.05), id="Adam"),
    ],
)
def test_reaches_the_constrained_optimum_of_least_squares(method, make):
    model = nn.Linear(8, 1).double()
    old, new = task_for(model, 3, 8), task_for(model, 40, 8, seed=1)
    kept = model(old[0]).detach()

    # Minimise ‖Xw − y‖² subject to Cw = kept: solve the system of its Lagrangian.
    c, x = (F.pad(task[0], (0, 1), value=1) for task in (old, new))
    system = torch.cat([torch.cat([x.T @ x, c.T], 1), F.pad(c, (0, 3))])
    optimum = torch.linalg.solve(system, torch.cat([x.T @ new[1], kept]))[:9, 0]

    memory = remember(model, [old], squared_error, method=method, alpha=1e-10)
    optimizer = protect(make(model.parameters()), model, memory)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
    descend(model, optimizer, lambda m: squared_error(m, new), 500, schedule)
    torch.testing.assert_close(torch.cat([model.weight[0], model.bias]), optimum, atol=1e-5, rtol=0)


@pytest.fixture
def guarded():
    """A model, its memory, and a function that gives how far its old outputs have moved."""
    model = nn.Sequential(nn.Linear(8, 2), nn.BatchNorm1d(2, affine=False)).double().eval()
    old = task_for(model, 3, 8)
    before = model(old[0]).detach()
    memory = remember(model, [old], squared_error, damping=1e-10)
    return model, memory, lambda: (model.eval()(old[0]) - before).abs().max()


def train(model, optimizer, closure=False):
    task = task_for(copy.deepcopy(model), 10, 8, seed=1)
    model.train()

    def backward():
        optimizer.zero_grad()
        loss = squared_error(model, task).mean()
        loss.backward()
        return loss

    losses = []
    for _ in range(20):
        losses.append(optimizer.step(backward) if closure else backward())
        if not closure:
            optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("kind", [SGD, AdamW])
def test_weight_decay_and_batch_norm_cannot_get_around_it(guarded, kind, closure):
    model, memory, drift = guarded
    optimizer = kind(model.parameters(), lr=0.05, weight_decay=0.3)
    assert protect(optimizer, model, memory) is optimizer
    train(model, optimizer, closure)
    assert model[1].training
    assert drift() < 1e-6


def test_unprotect_undoes_it_all_even_after_protecting_twice(guarded):
    model, memory, drift = guarded
    twin = copy.deepcopy(model)
    optimizer = protect(protect(Adam(model.parameters(), 0.05), model, memory), model, memory)
    unprotect(optimizer)
    unprotect(optimizer)
    train(model, optimizer)
    train(twin, Adam(twin.parameters(), 0.05))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert drift() > 0.1


def test_batch_norm_is_released_with_the_optimizer_and_in_copies(guarded):
    model, memory, _ = guarded
    optimizer = protect(SGD(model.parameters()), model, memory)
    duplicate = copy.deepcopy(model)
    del optimizer
    gc.collect()
    for one in (model, duplicate):
        one.train()(torch.randn(4, 8).double())
        assert one[1].num_batches_tracked == 1


def test_what_cannot_be_protected_is_refused(guarded):
    model, memory, _ = guarded
    other = nn.ModuleDict({"head": nn.Linear(8, 2)})
    for optimizer, owner, message in [
        (LBFGS(model.parameters()), model, "LBFGS"),
        (SGD(other.parameters()), other, r"lacks 0\.bias, 0\.weight, and has head\.weight"),
        (SGD(copy.deepcopy(model).parameters()), model, "not the model's"),
        (SGD([model[0].weight]), model, r"does not train 0\.bias"),
    ]:
        with pytest.raises(InputError, match=message):
            protect(optimizer, owner, memory)


def test_a_parameter_that_the_memory_never_saw_is_named(guarded):
    model, memory, _ = guarded
    model.append(nn.Linear(2, 2, bias=False))
    with pytest.warns(UserWarning, match=r"not protected: 2\.weight"):
        protect(SGD(model.parameters()), model, memory)

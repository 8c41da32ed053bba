"""Projecting inputs in place of gradients, and gradients in place of steps, gives the same step."""

import copy

import pytest
import torch
from dense import squared_error, task_for
from torch import nn
from torch.optim import SGD, Adam

from orthokeep import protect, remember, unprotect
from orthokeep.core.guard.recorder import Recorder

LAYERS = {
    "linear": (lambda: nn.Linear(9, 60), (2, 2, 9)),
    "convolution": (lambda: nn.Conv2d(3, 60, 3, 2, 1, bias=False), (1, 3, 4, 4)),
    "reflected": (lambda: nn.Conv1d(4, 60, 3, padding=1, padding_mode="reflect"), (1, 4, 3)),
}


def plain(model, task):
    squared_error(model, task).mean().backward()


def accumulated_and_clipped(model, task):
    plain(model, task)
    plain(model, (task[0].flip(1), task[1]))
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def with_a_penalty(model, task):
    (squared_error(model, task).mean() + 0.01 * model[0].weight.square().sum()).backward()


def discarded_once(model, task):
    plain(model, (task[0].flip(1), task[1]))
    model.zero_grad()
    plain(model, task)


@pytest.fixture
def shortcuts(monkeypatch):
    """For each step of a layer that is recorded, whether its factors were used."""
    monkeypatch.setattr("orthokeep.core.guard.matching.most_positions", lambda *_: 8)
    taken, project = [], Recorder.project

    def noting(*arguments):
        taken.append(project(*arguments))
        return taken[-1]

    monkeypatch.setattr(Recorder, "project", noting)
    return taken


def reference_step(model, optimizer, memory):
    own = dict(model.named_parameters())
    start = copy.deepcopy(model.state_dict())
    if not isinstance(optimizer, SGD):
        for name, gradient in memory.project({name: p.grad for name, p in own.items()}).items():
            own[name].grad = gradient.contiguous()
    optimizer.step()
    steps = memory.project({name: p - start[name] for name, p in own.items()})
    model.load_state_dict({name: start[name] + step for name, step in steps.items()})


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "backward", [plain, accumulated_and_clipped, with_a_penalty, discarded_once]
)
@pytest.mark.parametrize(
    "make", [lambda p: SGD(p, 0.01, momentum=0.9, nesterov=True), lambda p: Adam(p, 0.01)]
)
def test_the_step_is_the_same(shortcuts, name, backward, make):
    layer, shape = LAYERS[name]
    model = nn.Sequential(layer(), nn.LeakyReLU(inplace=name != "linear")).double()
    memory, task = remember(model, task_for(model, *shape)[:1]), task_for(model, *shape, seed=1)
    twin = copy.deepcopy(model)
    ours, theirs = protect(make(model.parameters()), model, memory), make(twin.parameters())
    for _ in range(3):
        for one in (model, twin):
            one.zero_grad()
            backward(one, task)
        raw = model[0].weight.grad.clone()
        ours.step()
        assert torch.equal(model[0].weight.grad, raw)
        reference_step(twin, theirs, memory)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert shortcuts == [name != "reflected" and backward in (plain, accumulated_and_clipped)] * 3


@pytest.mark.parametrize("interlude", ["unprotected", "weight decay", "another memory"])
def test_momentum_from_before_cannot_get_around_it(interlude):
    model = nn.Linear(12, 2).double()
    old, other, new = (task_for(model, 3, 12, seed=seed) for seed in range(3))
    memory = remember(model, old[:1], damping=1e-10)
    optimizer = protect(SGD(model.parameters(), 0.01, momentum=0.9), model, memory)

    def step():
        optimizer.zero_grad()
        plain(model, new)
        optimizer.step()

    step()
    if interlude == "unprotected":
        unprotect(optimizer)
    elif interlude == "weight decay":
        optimizer.param_groups[0]["weight_decay"] = 0.1
    else:
        protect(optimizer, model, remember(model, other[:1]))
    step()
    checkpoint, before = optimizer.state_dict(), model(old[0]).detach()
    optimizer = protect(SGD(model.parameters()), model, memory)
    optimizer.load_state_dict(checkpoint)
    optimizer.param_groups[0]["weight_decay"] = 0
    step()
    torch.testing.assert_close(model(old[0]), before)

"""`protect`, inside the training loops that people already have."""

import copy
import io
from functools import partial

import pytest
import torch
from dense import squared_error
from small_lesson import Lesson
from torch import nn, optim
from torch.optim import SGD, Adam, AdamW

from orthokeep import protect, remember


class Cautious(Adam):
    def step(self, closure=None):
        return super().step(closure)


class Shrinking(Adam):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data *= 0.999


OPTIMIZERS = {
    "nesterov": lambda p: SGD(p, 0.02, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda p: Adam(p, 0.01, amsgrad=True),
    "adamw": lambda p: AdamW(p, 0.01, weight_decay=0.1, foreach=True),
    "fused": lambda p: AdamW(p, 0.01, fused=True),
    "rmsprop": lambda p: optim.RMSprop(p, 0.003, momentum=0.5),
    "adagrad": lambda p: optim.Adagrad(p, 0.05),
    "subclass": lambda p: Cautious(p, 0.01),
    "shrinking": lambda p: Shrinking(p, 0.01),
}


@pytest.fixture
def lesson():
    return Lesson()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(lesson, name):
    lesson.train(lesson.protected(OPTIMIZERS[name](lesson.model.parameters())))
    lesson.assert_learned_and_kept()


def test_the_lesson_is_forgotten_without_protection(lesson):
    lesson.model.eval()
    lesson.train(Adam(lesson.model.parameters(), 0.01))
    assert (lesson.model(lesson.old[0]) - lesson.outputs).abs().max() > 0.1


@pytest.mark.parametrize("method", ["fisher", "input", "kronecker", "full"])
@pytest.mark.parametrize("kind", [SGD, Adam, Cautious])
@pytest.mark.parametrize("budget", [None, "1MB"])
def test_a_step_is_the_optimizers_own_projected_once(lesson, method, kind, budget):
    model = lesson.model.eval()
    memory = remember(model, [lesson.old], squared_error, method=method, budget=budget)
    start, twin = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    lesson.train(protect(kind(model.parameters(), 0.1), model, memory), 1)

    raw = {name: p.grad for name, p in model.named_parameters()}
    for name, gradient in (raw if kind is SGD else memory.project(raw)).items():
        twin.get_parameter(name).grad = gradient
    kind(twin.parameters(), 0.1).step()
    steps = memory.project({name: p - start[name] for name, p in twin.named_parameters()})
    expected = {name: start[name] + step for name, step in steps.items()}
    # `protect` does not shrink a gradient that Adam would rescale, which only Adam's ε can notice.
    atol = 1e-5 if method == "fisher" and kind is not SGD else 1e-7
    torch.testing.assert_close(dict(model.named_parameters()), expected, atol=atol, rtol=1e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_groups_a_scheduler_accumulation_and_clipping(lesson, scheduler_first):
    weights, rest = ([p for p in lesson.model.parameters() if p.ndim == n] for n in (2, 1))
    optimizer = AdamW([{"params": weights}, {"params": rest, "weight_decay": 0}])
    if not scheduler_first:
        lesson.protected(optimizer)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.03, 0.01], total_steps=40)
    if scheduler_first:
        lesson.protected(optimizer)
    for _ in range(40):
        optimizer.zero_grad(set_to_none=False)
        for half in (slice(3), slice(3, 6)):
            lesson.loss(half).backward()
        nn.utils.clip_grad_norm_(lesson.model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    lesson.assert_learned_and_kept()


@pytest.mark.parametrize("name", ["nesterov", "adamw", "fused"])
def test_autocast_and_a_scaler_that_skips_a_step(name):
    lesson, scaler = Lesson(torch.float32), torch.amp.GradScaler("cpu")
    optimizer = lesson.protected(OPTIMIZERS[name](lesson.model.parameters()))
    for step in range(40):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = lesson.loss() * (torch.inf if step == 5 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    lesson.assert_learned_and_kept(tolerance=0.02)


def test_groups_may_be_added_and_replaced(lesson):
    first, *_, last = lesson.model
    optimizer = lesson.protected(Adam(last.parameters(), 0.01))
    lesson.train(optimizer, 5)
    optimizer.add_param_group({"params": [*first.parameters()]})
    lesson.train(optimizer, 5)
    optimizer.param_groups[:] = [
        optimizer.param_groups[0] | {"params": [*lesson.model.parameters()]}
    ]
    lesson.train(optimizer)
    lesson.assert_learned_and_kept()


def test_a_head_may_be_replaced_by_a_larger_one_between_steps(lesson):
    optimizer = lesson.protected(SGD(lesson.model.parameters(), 0.1))
    lesson.train(optimizer, 5)
    old, lesson.model[3] = lesson.model[3], nn.Linear(16, 3).double()
    with torch.no_grad():
        lesson.model[3].weight[:2], lesson.model[3].bias[:2] = old.weight, old.bias
    optimizer.param_groups[0]["params"] = [*lesson.model.parameters()]
    new_output = lesson.model(lesson.old[0])[:, 2:].detach()
    lesson.outputs = torch.cat([lesson.outputs, new_output], 1)
    lesson.new = lesson.new[0], nn.functional.pad(lesson.new[1], (0, 1), value=1)
    lesson.train(optimizer)
    lesson.assert_learned_and_kept()


@pytest.mark.parametrize("kind", [Adam, partial(SGD, momentum=0.9)])
@pytest.mark.parametrize("protect_first", [False, True])
def test_a_resumed_run_ends_where_an_unbroken_one_does(lesson, protect_first, kind):
    lesson.memory = remember(lesson.model, [lesson.old])  # whose P differs from P²
    resumed, file = copy.deepcopy(lesson), io.BytesIO()
    optimizer = lesson.protected(kind(lesson.model.parameters(), 0.01))
    lesson.train(optimizer, 20)
    torch.save([lesson.model.state_dict(), optimizer.state_dict()], file)
    lesson.train(optimizer, 20)

    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.model.load_state_dict(weights)
    optimizer = kind(resumed.model.parameters())
    if protect_first:
        resumed.protected(optimizer)
    optimizer.load_state_dict(state)
    resumed.train(optimizer if protect_first else resumed.protected(optimizer), 20)
    torch.testing.assert_close(resumed.model.state_dict(), lesson.model.state_dict())


def test_a_sparse_embedding():
    model = nn.Embedding(4, 3, sparse=True)
    memory = remember(model, [(torch.tensor([[0, 1]]), 0)], squared_error, damping=1e-8)
    before = model.weight.detach().clone()
    optimizer = protect(optim.SparseAdam([model.weight], 0.1), model, memory)
    model(torch.tensor([1, 2])).sum().backward()
    optimizer.step()
    moved = (model.weight - before).norm(dim=1) > 1e-5
    assert moved.tolist() == [False, False, True, False]

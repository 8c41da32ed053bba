"""`protect` under other libraries' trainers and wrappers, and in copies of the model."""

import copy
import io
import warnings

import lightning
import pytest
import torch
from accelerate import Accelerator
from dense import squared_error
from small_lesson import Lesson
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from orthokeep import InputError, protect, remember, unprotect

every_kind = pytest.mark.parametrize(
    "make", [lambda p: SGD(p, 0.02, momentum=0.9), lambda p: AdamW(p, 0.01)], ids=["SGD", "AdamW"]
)


@pytest.fixture
def lesson():
    return Lesson()


@every_kind
@pytest.mark.parametrize("protect_first", [False, True])
def test_accelerate(lesson, make, protect_first):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = make(lesson.model.parameters())
    if protect_first:
        lesson.protected(optimizer)
    lesson.model, optimizer = accelerator.prepare(lesson.model, optimizer)
    if not protect_first:
        assert lesson.protected(optimizer) is optimizer
    for half in [slice(3), slice(3, 6)] * 40:
        with accelerator.accumulate(lesson.model):
            accelerator.backward(lesson.loss(half))
            optimizer.step()
            optimizer.zero_grad()
    lesson.assert_learned_and_kept()

    unprotect(optimizer)
    lesson.model.train()(lesson.new[0])
    assert lesson.model[1].num_batches_tracked == 1


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_transformers_trainer(lesson, tmp_path, own_optimizer):
    class Regression(Trainer):
        def compute_loss(self, model, inputs, **_):
            return squared_error(model, (inputs["x"], inputs["y"])).mean()

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(
        tmp_path, max_steps=60, learning_rate=0.02, remove_unused_columns=False, **quiet
    )
    optimizer = lesson.protected(AdamW(lesson.model.parameters(), 0.02)) if own_optimizer else None
    data = [{"x": x, "y": y} for x, y in zip(*lesson.new, strict=True)]
    trainer = Regression(lesson.model, arguments, train_dataset=data, optimizers=(optimizer, None))
    if not own_optimizer:
        lesson.protected(trainer.create_optimizer())
    trainer.train()
    lesson.assert_learned_and_kept()


@every_kind
@pytest.mark.parametrize("wrapped", [False, True])
def test_lightning(lesson, make, wrapped):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = lesson.model

        def training_step(self, batch):
            return squared_error(self.net, batch).mean()

        def configure_optimizers(self):
            optimizer = make(self.parameters())
            return optimizer if wrapped else lesson.protected(optimizer)

        def on_train_start(self):
            if wrapped:
                lesson.protected(self.optimizers())

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, precision="64-true", gradient_clip_val=5, barebones=True
    )
    trainer.fit(Module(), DataLoader([lesson.new] * 40, batch_size=None))
    lesson.assert_learned_and_kept()


@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_compiled_model(lesson, compiled_first):
    net = lesson.model
    lesson.model = torch.compile(net, backend="eager", fullgraph=True)
    if compiled_first:
        state = copy.deepcopy(net.state_dict())
        lesson.loss().backward()
        net.load_state_dict(state)
    optimizer = lesson.protected(Adam(net.parameters(), 0.01))
    lesson.train(optimizer)
    assert net[1].training
    unprotect(optimizer)
    state = copy.deepcopy(net.state_dict())
    lesson.loss()
    assert net[1].num_batches_tracked == 1
    net.load_state_dict(state)
    lesson.model = net
    lesson.assert_learned_and_kept()


def test_a_compiled_step(lesson):
    optimizer = lesson.protected(Adam(lesson.model.parameters(), 0.01))
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(40):
        optimizer.zero_grad()
        lesson.loss().backward()
        step()
    lesson.assert_learned_and_kept()


def test_a_compiled_part_keeps_its_memory(lesson):
    lesson.model[3] = torch.compile(lesson.model[3], backend="eager")
    lesson.train(lesson.protected(Adam(lesson.model.parameters(), 0.01)))
    lesson.assert_learned_and_kept()


class SharpnessAware(Optimizer):
    def __init__(self, parameters, make):
        super().__init__(parameters, {})
        self.inner = make(self.param_groups[0]["params"])

    def two_steps(self, loss):
        own = self.param_groups[0]["params"]
        detours = [0.01 * gradient for gradient in torch.autograd.grad(loss(), own)]
        for sign in (1, -1):
            for parameter, detour in zip(own, detours, strict=True):
                parameter.data.add_(detour, alpha=sign)
            if sign == 1:
                self.zero_grad()
                loss().backward()
        self.inner.step()

    def step(self, closure=None):
        self.inner.step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.999)


@every_kind
@pytest.mark.filterwarnings("error")
def test_a_wrapper_that_steps_another_optimizer(lesson, make):
    optimizer = lesson.protected(SharpnessAware(lesson.model.parameters(), make))
    with pytest.raises(
        TypeError
    ):  # A step that fails must not leave the guard waiting for its end.
        optimizer.step(unknown=1)
    for _ in range(20):
        optimizer.two_steps(lesson.loss)
    lesson.train(optimizer, 20)
    lesson.assert_learned_and_kept()


def test_weights_that_move_without_any_step_are_reported_once(lesson):
    optimizer = lesson.protected(SGD(lesson.model.parameters()))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(10):  # as when gradients accumulate
            lesson.loss().backward()
        assert not said
        for _ in range(10):
            optimizer.zero_grad()
            lesson.loss().backward()
            for parameter in lesson.model.parameters():
                parameter.data -= 0.01 * parameter.grad
    (warning,) = said
    assert "nothing is protected" in str(warning.message)


def test_what_is_no_optimizer_is_refused(lesson):
    with pytest.raises(InputError, match="object is no torch optimizer"):
        lesson.protected(object())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_copies_of_a_protected_model_are_plain():
    model = nn.Sequential(nn.Linear(400, 400), nn.BatchNorm1d(400))
    inputs, calls = torch.randn(400, 400), []
    theirs = model[1].register_forward_hook(lambda *_: calls.append(1))
    optimizer = protect(SGD(model.parameters()), model, remember(model, [inputs]))
    model(inputs)
    average = AveragedModel(model, use_buffers=True)
    calls.clear()
    update_bn([inputs], average)
    assert (average.module[1].num_batches_tracked, model[1].num_batches_tracked) == (1, 0)
    assert calls == [1]

    theirs.remove()
    for one in (model, copy.deepcopy(model)):
        torch.save(one, file := io.BytesIO())
        assert b"orthokeep" not in file.getvalue()
        torch.testing.assert_close(torch.jit.script(one).eval()(inputs), one.eval()(inputs))
    unprotect(optimizer)
    assert "orthokeep" not in repr(vars(model[1]))
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in model)

"""Branches that start at zero: peft's adapters, in both orders, and gates of one's own."""

import copy

import pytest
import torch
from dense import METHODS, squared_error, task_for
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.optim import SGD, Adam
from transformers import GPT2Config, GPT2LMHeadModel

from orthokeep import InputError, protect, remember
from orthokeep.core.memory.fitting import fitted
from orthokeep.core.memory.lora import SecondFactor
from orthokeep.core.memory.memory import header_of, states_of


def network():
    return nn.Sequential(nn.Linear(60, 40), nn.Tanh(), nn.Linear(40, 3)).double()


def adapted(model, **settings):
    return get_peft_model(model, LoraConfig(**{"target_modules": ["0", "2"]} | settings))


def trial(model, old, new, memory=None, kind=Adam, rate=0.01):
    """The largest change of an old output, and the share of the new loss that is left."""
    before, first = model(old[0]).detach(), squared_error(model, new).mean().item()
    optimizer = kind([p for p in model.parameters() if p.requires_grad], rate)
    if memory:
        protect(optimizer, model, memory)
        torch.testing.assert_close(model(old[0]), before)
    for _ in range(150):
        optimizer.zero_grad()
        squared_error(model, new).mean().backward()
        optimizer.step()
    return (model(old[0]) - before).abs().max(), squared_error(model, new).mean() / first


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "rate"), [(Adam, 0.01), (SGD, 0.1)])
@pytest.mark.parametrize("base_first", [False, True])
def test_an_adapter_learns_and_keeps(base_first, kind, rate):
    model = network()
    old, new = task_for(model, 8, 60), task_for(model, 8, 60, seed=1)
    memory = remember(model, old[:1], damping=1e-4)
    model = adapted(model)
    memory = memory if base_first else remember(model, old[:1], damping=1e-4)
    assert not model.get_parameter("base_model.model.0.lora_B.default.weight").any()

    assert trial(copy.deepcopy(model), old, new, None, kind, rate)[0] > 0.1
    moved, left = trial(model, old, new, memory, kind, rate)
    assert moved < 0.005
    assert left < 0.3


@pytest.mark.filterwarnings("error")
def test_tasks_add_up_across_adapters_and_merging():
    model = network()
    first, second, third = (task_for(model, 5, 60, seed=seed) for seed in range(3))
    base_memory = remember(model, first[:1], damping=1e-4)
    model = adapted(model)
    trial(model, first, second, base_memory)
    both = [torch.cat(parts) for parts in zip(first, second, strict=True)]

    merged = copy.deepcopy(model).merge_and_unload().requires_grad_()
    memory = remember(merged, second[:1], previous=base_memory)
    assert trial(adapted(merged), both, third, memory)[0] < 0.005

    memory = remember(model, second[:1], previous=base_memory)
    assert trial(copy.deepcopy(model), both, third, memory)[0] < 0.02
    model.add_adapter("next", LoraConfig(r=4, target_modules=["0", "2"]))
    model.base_model.set_adapter(["default", "next"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".next." in name)
    moved, left = trial(model, both, third, memory)
    assert moved < 0.005
    assert left < 0.3


@pytest.mark.filterwarnings("error")
def test_a_convolution_and_a_module_that_is_trained_whole():
    model = nn.Sequential(nn.Conv1d(20, 30, 3), nn.Tanh(), nn.Flatten(), nn.Linear(60, 3)).double()
    old, new = task_for(model, 4, 20, 4), task_for(model, 4, 20, 4, seed=1)
    memory = remember(model, old[:1], damping=1e-4)
    model = adapted(model, target_modules=["0"], modules_to_save=["3"])
    moved, left = trial(model, old, new, memory)
    assert moved < 0.005
    assert left < 0.3


@pytest.mark.parametrize("base_first", [False, True])
def test_gpt2_with_padding(base_first):
    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=48, n_layer=1, n_head=2)
    model = GPT2LMHeadModel(config).double().eval()
    old, new = torch.randint(50, (2, 2, 6))
    batch = {"input_ids": old, "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}
    memory = remember(model, [batch | {"labels": old}], damping=1e-6)
    model = adapted(model, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    memory = memory if base_first else remember(model, [batch], damping=1e-6)
    before, first = model(**batch).logits.detach(), model(new, labels=new).loss.item()
    optimizer = protect(Adam(model.parameters(), 0.01), model, memory)
    for _ in range(30):
        optimizer.zero_grad()
        model(new, labels=new).loss.backward()
        optimizer.step()
    moved = (model(**batch).logits - before).abs().amax(2)
    assert model(new, labels=new).loss < first - 0.2
    assert moved[batch["attention_mask"] == 1].max() < 0.25 * moved.max()


def test_both_factors_against_the_dense_reference():
    model, x = nn.Sequential(nn.Linear(6, 1)).double(), torch.randn(20, 6).double()
    memory = remember(model, [x], lambda m, x: m(x)[:, 0], alpha=2.0)
    model = adapted(model, target_modules=["0"], r=3)
    memory, name = fitted(memory, model), "base_model.model.0.lora_A.default"
    first, gradient = model.get_submodule(name).weight.detach(), torch.randn(3, 6).double()
    shrunk = memory.project({f"{name}.weight": gradient})[f"{name}.weight"]
    torch.testing.assert_close(shrunk, gradient @ (2 * (x.T @ x + 2 * torch.eye(6)).inverse()))

    project = SecondFactor(first, states_of(memory)[name], header_of(memory).settings)
    inputs, alpha, identity = x @ first.T, 2 / 3, torch.eye(3).double()
    expected = alpha * (inputs.T @ inputs + alpha * identity).inverse()
    torch.testing.assert_close(project(identity), expected)


def test_what_a_base_models_memory_cannot_cover_is_said():
    x = torch.randn(8, 60).double()
    model = network()
    model[2].requires_grad_(False)
    memory, fisher = remember(model, [x]), remember(model, [x], method="fisher")
    model = adapted(model, use_dora=True)
    with pytest.warns(UserWarning, match=r"not protected: .*0\.lora_magn.*2\.lora_A.*2\.lora_B"):
        protect(Adam(model.parameters()), model, memory)
    with pytest.raises(InputError, match="'fisher' memory cannot protect an adapter"):
        protect(Adam(model.parameters()), model, fisher)


class Gated(nn.Module):
    """Its branch ends in a layer of zeros, and then in a gate of zero."""

    def __init__(self):
        super().__init__()
        self.branch, self.gate = network(), nn.Parameter(torch.zeros(()).double())
        nn.init.zeros_(self.branch[2].weight)

    def forward(self, x):
        return x[:, :3] + self.gate * self.branch(x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", METHODS)
def test_layers_behind_gates_are_remembered_and_the_gates_stay_shut(method):
    model = Gated()
    old, state = task_for(model, 8, 60), copy.deepcopy(model.state_dict())
    memory = remember(model, [old], squared_error, method=method)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not any(one.empty for one in states_of(memory).values())
    if method == "input":
        step = {
            "branch.0.weight": old[0][:1].expand(40, -1),
            "branch.0.bias": torch.ones(40).double(),
        }
        assert memory.project(step)["branch.0.weight"].norm() < 0.5 * step["branch.0.weight"].norm()


def test_alpha_cannot_protect_them_and_says_so():
    with pytest.warns(UserWarning, match="use `damping`: branch.0, branch.2"):
        remember(Gated(), [torch.randn(8, 60).double()], alpha=1)

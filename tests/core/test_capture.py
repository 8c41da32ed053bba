"""Per-sample gradients, against autograd on one sample at a time."""

import pytest
import torch
from dense import assert_projects_as, columns, projector, random_gradients, squared_error, task_for
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from orthokeep import remember


def assert_captured(model, name, batch):
    memory = remember(model, [batch], squared_error, method="full", alpha=0.1)
    a = columns(model, name, batch)
    assert_projects_as(memory, model, name, projector("full", a @ a.T, 0.1))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=60)
@given(
    axes=st.integers(1, 3),
    kernel=st.tuples(*[st.integers(1, 3)] * 3),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    padding=st.sampled_from([0, 1, 2, "same", "valid"]),
    mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    bias=st.booleans(),
)
def test_convolutions(axes, kernel, stride, dilation, groups, padding, mode, bias):
    stride = 1 if padding == "same" else stride
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    model = nn.Sequential(kind(4, 4, kernel[:axes], stride, padding, dilation, groups, bias, mode))
    assert_captured(model.double(), "0", task_for(model, 3, 4, *(6, 5, 5)[:axes]))


class Rearranged(nn.Module):
    """A layer whose rows are not simply the samples."""

    def __init__(self, apply):
        super().__init__()
        self.layer, self.rearrange = nn.Linear(4, 4).double(), apply

    def forward(self, x):
        return self.rearrange(self.layer, x)


@pytest.mark.parametrize(
    "apply",
    [
        pytest.param(lambda f, x: f(x), id="sequence"),
        pytest.param(lambda f, x: f(x.transpose(0, 1)).transpose(0, 1), id="batch second"),
        pytest.param(lambda f, x: f(x.flatten(0, 1)).view_as(x), id="flattened"),
        pytest.param(lambda f, x: f(x.flip(0)).flip(0), id="reordered"),
        pytest.param(lambda f, x: f(f(x).tanh()), id="twice"),
        pytest.param(lambda f, x: torch.stack([f(one) for one in x]), id="in a loop"),
        pytest.param(lambda f, x: f(input=x).relu_(), id="in-place activation"),
        pytest.param(lambda f, x: x * f(x[0, 0]), id="shared by all samples"),
    ],
)
def test_gradients_go_to_the_right_sample(apply):
    model = Rearranged(apply)
    assert_captured(model, "layer", task_for(model, 3, 3, 4))


def test_parameters_with_no_rule_are_named_and_held_still():
    model = nn.Sequential(nn.Linear(4, 4), nn.PReLU(), nn.Linear(4, 2))
    with pytest.warns(UserWarning, match=r"held still: 1\.weight$"):
        memory = remember(model, [task_for(model, 3, 4)], squared_error)
    projected = memory.project(random_gradients(model))
    assert projected["1.weight"] == 0
    assert projected["0.weight"].norm() > 0


def test_a_weight_that_is_also_used_outside_its_module_is_held_still():
    model = Rearranged(lambda f, x: f(x) @ f.weight)
    with pytest.warns(UserWarning, match=r"held still: layer\.bias, layer\.weight$"):
        memory = remember(model, [task_for(model, 3, 4)], squared_error)
    assert not any(part.any() for part in memory.project(random_gradients(model)).values())


def test_a_layer_that_the_old_task_never_uses_is_free():
    model = Rearranged(lambda f, x: f(x))
    model.spare = nn.Linear(4, 2)
    gradients = random_gradients(model)
    projected = remember(model, [task_for(model, 3, 4)], squared_error).project(gradients)
    assert torch.equal(projected["spare.weight"], gradients["spare.weight"])

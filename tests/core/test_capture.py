"""Per-sample gradients, against autograd on one sample at a time."""

import pytest
import torch
import zoo
from dense import (
    METHODS,
    assert_projects_as,
    columns,
    projector,
    random_gradients,
    sample_gradients,
    squared_error,
    task_for,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from orthokeep import remember
from orthokeep.core.memory.memory import header_of, states_of


def assert_exact(model, task, method="full"):
    """Eq. 1 for every layer, whatever its parameters are."""
    memory = remember(model, [task], squared_error, method=method, alpha=0.1)
    samples, gradients = sample_gradients(model, task), random_gradients(model)
    projected, layers = memory.project(gradients), header_of(memory).layers.values()
    assert sorted(key for layer in layers for key in layer.parameters) == sorted(gradients)
    for layer in layers:
        before, after, *a = (
            torch.cat([tensors[key].flatten() for key in layer.parameters])
            for tensors in (gradients, projected, *samples)
        )
        matrix = sum(column.outer(column) for column in a)
        matrix = matrix.diag().diag() if method == "fisher" else matrix
        torch.testing.assert_close(
            after, projector(method, matrix, 0.1) @ before, atol=1e-6, rtol=0
        )
    return memory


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


@given(
    axes=st.integers(1, 3),
    kernel=st.tuples(*[st.integers(1, 3)] * 3),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 2]),
    padding=st.integers(0, 1),
    extra=st.booleans(),
    bias=st.booleans(),
)
@settings(max_examples=40)
def test_transposed_convolutions(axes, kernel, stride, dilation, groups, padding, extra, bias):
    kind = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)[axes - 1]
    extra = int(extra and stride > 1)
    model = kind(4, 6, kernel[:axes], stride, padding, extra, groups, bias, dilation).double()
    memory = assert_exact(model, task_for(model, 3, 4, *(5, 4, 3)[:axes]))
    assert states_of(memory)[""].inputs.shape[1] == groups


@pytest.mark.parametrize("method", ["full", "fisher"])
@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_parameter_gets_its_exact_gradients(name, method):
    model, task = zoo.make(name, samples=4)
    assert_exact(model, task, method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", zoo.NAMES)
def test_a_projected_step_leaves_the_old_losses(name, method):
    model, task = zoo.make(name, samples=2)
    # `kronecker` sees only the batch's summed gradient at a layer that all its samples share.
    apart = (name, method) == ("learned query", "kronecker")
    batches = zip(*(part.split(1) for part in task), strict=True) if apart else [task]
    memory = remember(model, batches, squared_error, method=method, damping=1e-12)
    gradients = random_gradients(model)
    projected = memory.project(gradients)
    for sample in sample_gradients(model, task):
        before, after = (sum((sample[k] * g[k]).sum() for k in g) for g in (gradients, projected))
        assert abs(after) < 1e-4 * abs(before)


@pytest.mark.parametrize("method", ["input", "kronecker", "full"])
@pytest.mark.parametrize("name", sorted(set(zoo.NAMES) - {"learned query"}))
def test_the_batch_size_does_not_matter(name, method):
    model, task = zoo.make(name, samples=4)
    singly = zip(*(part.split(1) for part in task), strict=True)
    one, other = (
        remember(model, batches, squared_error, method=method, samples=3)
        for batches in ([task], singly)
    )
    gradients = random_gradients(model)
    torch.testing.assert_close(one.project(gradients), other.project(gradients))


@pytest.mark.parametrize("name", ["attention", "product", "tied layers", "subclass"])
def test_a_linear_map_keeps_its_free_directions_however_it_is_written(name):
    model, task = zoo.make(name, samples=1)
    gradients = random_gradients(model)
    projected = remember(model, [task], squared_error, damping=1e-12).project(gradients)
    for key, gradient in gradients.items():
        assert gradient.ndim < 2 or projected[key].norm() > 0.3 * gradient.norm()


def test_an_embedding_is_free_where_it_was_never_looked_up_and_may_grow():
    model = nn.Embedding(6, 3, sparse=True)
    memory = remember(model, [(torch.tensor([[0, 2], [2, 3]]), 0)], squared_error, damping=1e-6)
    projected = memory.project({"weight": torch.ones(8, 3)})["weight"]
    torch.testing.assert_close(
        projected[:, 0], torch.tensor([0.0, 1, 0, 0, 1, 1, 1, 1]), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["layer norm", "bare vector", "embedding"])
def test_any_parameter_may_grow_in_its_first_dimension(name, method):
    model, task = zoo.make(name, samples=3)
    memory = remember(model, [task], squared_error, method=method)
    gradients = random_gradients(model)
    longer = {key: torch.cat([g, torch.zeros_like(g[:2])]) for key, g in gradients.items()}
    old_part = {key: g[:-2] for key, g in memory.project(longer).items()}
    torch.testing.assert_close(old_part, memory.project(gradients))


def test_a_layer_that_the_old_task_never_uses_is_named_and_free():
    model = Rearranged(lambda f, x: f(x))
    model.spare = nn.Linear(4, 2)
    with pytest.warns(UserWarning, match=r"stay free: spare\.weight, spare\.bias$") as caught:
        memory = remember(model, [task_for(model, 3, 4)], squared_error)
    assert caught[0].filename == __file__
    gradients = random_gradients(model)
    assert torch.equal(memory.project(gradients)["spare.weight"], gradients["spare.weight"])


@pytest.mark.parametrize("frozen", ["weight", "bias"])
@pytest.mark.parametrize("name", ["batch norm", "transposed", "subclass"])
def test_half_of_a_layer_may_be_frozen(name, frozen):
    model, task = zoo.make(name, samples=3)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not key.endswith(frozen))
    assert_exact(model, task)

import pytest
import torch
from torch import nn

from orthokeep import InputError, remember, signed_sum


def test_its_squared_gradient_is_that_of_all_the_outputs():
    x, weight = torch.randn(20000, 1).double().sign(), torch.randn(1, 4).double()
    x.requires_grad_()
    outputs = {
        "one": x @ weight[:, :3],
        "more": [(x @ weight[:, 3:])[:, 0], x.sum(), x.detach(), None],
    }
    (gradients,) = torch.autograd.grad(signed_sum(outputs).sum(), x)
    assert abs(gradients.square().mean() / weight.square().sum() - 1) < 0.06


def test_remember_needs_no_labels_and_leaves_the_random_numbers_alone():
    model, x = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)), torch.randn(9, 6)
    state, step = torch.get_rng_state(), {"0.weight": x[:5]}
    plain, *others = (
        remember(model, [batch]).project(step)
        for batch in (x, (x, "labels"), [x], {"input": x, "labels": None})
    )
    assert torch.equal(state, torch.get_rng_state())
    assert plain["0.weight"].norm() < 0.5 * x[:5].norm()
    torch.testing.assert_close(others, [plain] * 3)


def test_outputs_that_cannot_serve_are_refused():
    x = torch.ones(3, 2, requires_grad=True)
    with pytest.raises(InputError, match="no tensor"):
        signed_sum([x.sum(), x.detach()])
    with pytest.raises(InputError, match=r"first dimension, \[2, 3\]"):
        signed_sum([x, x.T])

"""Blending several tasks' changes, against dense least squares."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from orthokeep import remember
from orthokeep.core.memory import blending


@given(st.integers(1, 4), st.integers(2, 7), st.integers(1, 12), st.integers(0, 99))
def test_a_blend_is_nearest_to_each_change_on_its_own_inputs(tasks, width, samples, seed):
    torch.manual_seed(seed)
    layer, size = nn.Linear(width, 3).double(), width + 1
    inputs = torch.randn(tasks, samples, width).double()
    changes = torch.randn(tasks, 3, size).double()
    memories = [remember(layer, [x], lambda m, x: m(x).sum(1), method="input") for x in inputs]
    named = [{"weight": one[:, :-1], "bias": one[:, -1]} for one in changes]
    found = blending.blended(named, memories)

    rows = nn.functional.pad(inputs, (0, 1), value=1)
    rows *= size**0.5 / rows.norm(dim=(1, 2), keepdim=True)  # to a mean eigenvalue of 1
    ridge = blending._RIDGE**0.5 * torch.eye(size).double().expand(tasks, -1, -1)
    rows = torch.cat([rows, ridge], 1)
    best = torch.linalg.lstsq(rows.flatten(0, 1), (rows @ changes.mT).flatten(0, 1)).solution.T
    torch.testing.assert_close(found, {"weight": best[:, :-1], "bias": best[:, -1]})

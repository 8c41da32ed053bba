"""Covariances with dead features, also on a LAPACK that fails on them."""

import pytest
import torch
from array_api_compat.torch import linalg
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import orthokeep
from orthokeep.core.memory.eigen import eigh

REFERENCE = torch.linalg.eigh


def fragile(matrix):
    """It does not converge on any matrix that is singular."""
    values, vectors = REFERENCE(matrix)
    if values.numel() and (values[..., 0] <= 1e-12 * values[..., -1]).any():
        raise torch.linalg.LinAlgError("the algorithm failed to converge")
    return values, vectors


def silently_wrong(matrix):
    try:
        return fragile(matrix)
    except torch.linalg.LinAlgError:
        return tuple(part * torch.nan for part in REFERENCE(matrix))


@pytest.mark.parametrize("lapack", [REFERENCE, fragile, silently_wrong])
@given(
    seed=st.integers(0, 999),
    groups=st.sampled_from([(), (1,), (3,)]),
    samples=st.integers(1, 20),
    alive=st.sampled_from([0, 0.3, 1]),
)
def test_the_eigenpairs_give_the_matrix_back(lapack, seed, groups, samples, alive):
    torch.manual_seed(seed)
    x = torch.randn(*groups, samples, 12).double() * (torch.rand(*groups, 1, 12) < alive)
    matrix = x.mT @ x
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linalg, "eigh", lapack)
        values, vectors = eigh(matrix)
    in_numpy = eigh(matrix.numpy())
    torch.testing.assert_close(torch.from_numpy(in_numpy[0]), values)
    torch.testing.assert_close(values, REFERENCE(matrix)[0])
    torch.testing.assert_close((vectors * values[..., None, :]) @ vectors.mT, matrix)
    torch.testing.assert_close(vectors.mT @ vectors, torch.eye(12).double().expand_as(matrix))


@pytest.mark.parametrize("method", ["input", "kronecker", "lowrank", "neig"])
def test_remember_survives_dead_features(method, monkeypatch):
    model, x = nn.Linear(30, 2), torch.randn(8, 30) * (torch.arange(30) < 12)
    gradients = {name: torch.randn_like(p) for name, p in model.named_parameters()}

    def projected():
        memory = orthokeep.remember(model, [x, x], lambda m, x: m(x).square().sum(1), method=method)
        return memory.project(gradients)

    expected = projected()
    monkeypatch.setattr(linalg, "eigh", fragile)
    torch.testing.assert_close(projected(), expected, atol=1e-3, rtol=1e-3)

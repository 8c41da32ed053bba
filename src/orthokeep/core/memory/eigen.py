"""The eigenpairs of a covariance matrix, on any LAPACK."""

from contextlib import suppress

import torch
from torch import Tensor


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """As `torch.linalg.eigh`, for matrices with no eigenvalue much below zero.

    Dead features, such as channels that a ReLU never lets through, give rows of zeros. Some LAPACK
    builds do not converge on the many tiny eigenvalues that they give, so we leave them out.
    """
    alive = matrix.ne(0).any(-1).flatten(0, -2).any(0) if matrix.ndim > 2 else matrix.ne(0).any(1)
    if alive.all():
        return _converged(matrix)
    live, dead = alive.nonzero()[:, 0], (~alive).nonzero()[:, 0]
    values, vectors = matrix.new_zeros(matrix.shape[:-1]), torch.zeros_like(matrix)
    vectors[..., dead, torch.arange(len(dead))] = 1
    found = _converged(matrix[..., live[:, None], live])
    values[..., len(dead) :], vectors[..., live, len(dead) :] = found
    return values.clamp_(min=0), vectors


def _converged(matrix: Tensor) -> tuple[Tensor, Tensor]:
    with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        values, vectors = torch.linalg.eigh(matrix)
        if values.isfinite().all() and vectors.isfinite().all():
            return values, vectors
    # Adding the identity keeps the eigenvectors, and leaves no eigenvalue near zero.
    scale = matrix.abs().amax((-2, -1), keepdim=True).clamp(min=torch.finfo(matrix.dtype).tiny)
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    values, vectors = torch.linalg.eigh(matrix / scale + identity)
    return (values - 1) * scale[..., 0], vectors

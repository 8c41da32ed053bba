"""The eigenpairs of a covariance matrix, on any LAPACK."""

from contextlib import suppress

from orthokeep.arrays import Array, library_of, zeros

ZERO = 1e-13  # of the largest eigenvalue; below it lies rounding noise


def eigh(matrix: Array) -> tuple[Array, Array]:
    """As its library's `linalg.eigh`, for matrices with no eigenvalue much below zero.

    Dead features, such as channels that a ReLU never lets through, give rows of zeros. Some LAPACK
    builds do not converge on the many tiny eigenvalues that they give, so we leave them out.
    """
    xp = library_of(matrix)
    alive = xp.any(matrix != 0, axis=(*range(matrix.ndim - 1),))
    if alive.all():
        return _converged(matrix)
    (live,), (dead,) = xp.nonzero(alive), xp.nonzero(~alive)
    values, vectors = zeros(matrix, *matrix.shape[:-1]), xp.zeros_like(matrix)
    vectors[..., dead, [*range(len(dead))]] = 1
    found = _converged(matrix[..., live[:, None], live])
    values[..., len(dead) :], vectors[..., live, len(dead) :] = found
    return values.clip(min=0), vectors


def _converged(matrix: Array) -> tuple[Array, Array]:
    xp = library_of(matrix)
    with suppress(xp.linalg.LinAlgError):
        values, vectors = xp.linalg.eigh(matrix)
        if xp.isfinite(values).all() and xp.isfinite(vectors).all():
            return values, vectors
    # Adding the identity keeps the eigenvectors, and leaves no eigenvalue near zero.
    scale = xp.max(abs(matrix), axis=(-2, -1), keepdims=True).clip(min=xp.finfo(matrix.dtype).tiny)
    shifted, diagonal = matrix / scale, [*range(matrix.shape[-1])]
    shifted[..., diagonal, diagonal] += 1
    values, vectors = xp.linalg.eigh(shifted)
    return (values - 1) * scale[..., 0], vectors

"""The arrays, colours and textures that the camera's pictures are made of."""

from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

Plane = NDArray[np.float32]  # a value for each pixel; colours have a last axis of 3

# Every material takes its colours from this one list, so colour does not give the class away.
_PALETTE = np.array(
    [
        *[(0.92, 0.91, 0.88)] * 3,  # white
        *[(0.70, 0.55, 0.37)] * 2,  # brown paper
        (0.70, 0.71, 0.73),
        (0.80, 0.14, 0.13),
        (0.14, 0.33, 0.70),
        (0.15, 0.55, 0.30),
        (0.93, 0.76, 0.16),
        (0.92, 0.47, 0.14),
        (0.45, 0.72, 0.84),
        (0.36, 0.22, 0.16),
        (0.56, 0.28, 0.58),
    ],
    dtype=np.float32,
)
_NOISE_SIZE = 256  # a power of two, so that a mask wraps it, which is much faster than %


def colour(rng: Generator) -> Plane:
    varied = _PALETTE[rng.integers(len(_PALETTE))] + rng.normal(0, 0.035, 3)
    return varied.clip(0.03, 0.97).astype(np.float32)


def filled(like: Plane, paint: Plane) -> Plane:
    """One colour at every pixel of a row. Each channel is contiguous, which makes `coat` faster."""
    return paint[:, None].repeat(len(like), 1).T


def coat(colours: Plane, where: ArrayLike, paint: ArrayLike) -> None:
    """Cover `colours` with `paint`, as far as `where` is 1."""
    weight, paint = np.asarray(where, dtype=np.float32), np.asarray(paint, dtype=np.float32)
    for channel in range(3):  # several times faster than broadcasting over so short an axis
        colours[..., channel] += weight * (paint[..., channel] - colours[..., channel])


def smooth_noise(rng: Generator, shape: tuple[int, int], scales: tuple[float, float]) -> Plane:
    """Noise of unit variance that tiles, with features of about `scales` pixels."""
    down, along = np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])
    blur = np.exp(-4 * ((down * scales[0]) ** 2 + (along * scales[1]) ** 2))
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=shape)) * blur, shape)
    return ((noise - noise.mean()) / noise.std()).astype(np.float32)


@cache
def _tile(scale: int) -> Plane:
    return smooth_noise(np.random.default_rng(scale), (_NOISE_SIZE,) * 2, (scale, scale))


def mottle(rng: Generator, x: Plane, y: Plane, scale: int) -> Plane:
    """Smooth noise at the pixel coordinates `x` and `y`, from a random place in a fixed tile."""
    left, top = rng.integers(_NOISE_SIZE, 2 * _NOISE_SIZE, 2).tolist()
    rows, columns = (part.astype(np.int32) & (_NOISE_SIZE - 1) for part in (y + top, x + left))
    return _tile(scale).take(rows * _NOISE_SIZE + columns)

"""Convolutions: a linear layer applied to the patch around each output position."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from orthokeep.core.capture.rules import Patches, Use, rule

Sizes = int | Sequence[int]  # one for all axes, or one for each


@rule(F.conv1d, F.conv2d, F.conv3d)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Use | None:
    def patches(deltas: Tensor) -> Patches:
        if isinstance(padding, str):
            totals = [reach if padding == "same" else 0 for reach in _reaches(weight, dilation)]
        else:
            totals = [2 * side for side in _each(padding, weight)]
        padded = _padded(input, [(total // 2, total - total // 2) for total in totals])
        return _windows(padded, deltas, weight, stride, dilation, groups)

    return Use(weight, bias, patches, "rows", groups) if input.ndim == weight.ndim else None


@rule(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def transposed_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Use | None:
    """It is a convolution of the mirrored input, with zeros between its elements."""

    def patches(deltas: Tensor) -> Patches:
        strides, axes = _each(stride, weight), list(range(2, input.ndim))
        sizes = ((size - 1) * step + 1 for size, step in zip(input.shape[2:], strides, strict=True))
        spaced = input.new_zeros(*input.shape[:2], *sizes)
        spaced[tuple(slice(None, None, step) for step in (1, 1, *strides))] = input
        sides = _reaches(weight, dilation), _each(padding, weight), _each(output_padding, weight)
        margins = [(r - p, r - p + extra) for r, p, extra in zip(*sides, strict=True)]
        mirrored = _padded(spaced, margins).flip(axes)
        return _windows(mirrored, deltas.flip(axes), weight, 1, dilation, groups)

    return Use(weight, bias, patches, "columns", groups) if input.ndim == weight.ndim else None


def _each(sizes: Sizes, weight: Tensor) -> list[int]:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * (weight.ndim - 2) if len(given) == 1 else given


def _reaches(weight: Tensor, dilation: Sizes) -> list[int]:
    """On each axis, the distance from the kernel's first element to its last."""
    return [d * (k - 1) for k, d in zip(weight.shape[2:], _each(dilation, weight), strict=True)]


def _padded(inputs: Tensor, margins: list[tuple[int, int]]) -> Tensor:
    return F.pad(inputs, [side for pair in reversed(margins) for side in pair])


def _windows(
    inputs: Tensor, deltas: Tensor, weight: Tensor, stride: Sizes, dilation: Sizes, groups: int
) -> Patches:
    geometry = _reaches(weight, dilation), _each(stride, weight), _each(dilation, weight)
    for axis, (reach, step, gap) in enumerate(zip(*geometry, strict=True), 2):
        inputs = inputs.unfold(axis, reach + 1, step)[..., ::gap]
    behind_positions = weight.ndim - 1, weight.ndim
    grouped = (part.unflatten(1, (groups, -1)) for part in (inputs, deltas))
    return Patches(*(part.movedim((1, 2), behind_positions) for part in grouped))

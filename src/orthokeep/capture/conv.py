"""Convolutions: a linear layer applied to the patch around each output position."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from orthokeep.capture.rules import rule
from orthokeep.layer import Factors

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


@rule(nn.Conv1d, nn.Conv2d, nn.Conv3d)
def convolution(module: Convolution, inputs: Tensor, deltas: Tensor) -> Factors:
    axes = len(module.kernel_size)
    if inputs.ndim == axes + 1:  # no batch dimension
        inputs, deltas = inputs[None], deltas[None]
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    patches = F.pad(inputs, _padding(module), mode)
    geometry = zip(module.kernel_size, module.stride, module.dilation, strict=True)
    for axis, (kernel, stride, dilation) in enumerate(geometry):
        patches = patches.unfold(2 + axis, dilation * (kernel - 1) + 1, stride)[..., ::dilation]
    # (samples, channels, *positions, *kernel) to (samples, groups, positions, columns)
    patches = patches.unflatten(1, (module.groups, -1)).movedim(2, 2 + axes)
    patches = patches.flatten(2 + axes).flatten(2, 1 + axes)
    deltas = deltas.unflatten(1, (module.groups, -1))
    return Factors(patches, deltas.reshape(*deltas.shape[:3], math.prod(deltas.shape[3:])).mT)


def _padding(module: Convolution) -> list[int]:
    """As `F.pad` takes it: before and after, from the last axis to the first."""
    if isinstance(module.padding, str):
        spans = zip(module.kernel_size, module.dilation, strict=True)
        totals = [d * (k - 1) if module.padding == "same" else 0 for k, d in spans]
    else:
        totals = [2 * side for side in module.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

"""Normalisation: each channel is a linear layer of its own, on one normalised input."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from orthokeep.core.capture.rules import Patches, Use, rule


def _use(
    weight: Tensor | None, bias: Tensor | None, normalised: Callable[[], Tensor], last: int = 0
) -> Use:
    """The channels are the `last` dimensions, or else the second."""

    def patches(deltas: Tensor) -> Patches:
        parts = normalised(), deltas
        return Patches(
            *((p.flatten(-last) if last else p.movedim(1, -1))[..., None] for p in parts)
        )

    return Use(weight, bias, patches, "scales")


@rule(F.batch_norm)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    **rest: Any,
) -> Use:
    stored = (None, None) if training else (running_mean, running_var)
    return _use(weight, bias, partial(F.batch_norm, input, *stored, training=training, **rest))


@rule(F.instance_norm)
def instance_norm(
    input: Tensor, *, weight: Tensor | None = None, bias: Tensor | None = None, **rest: Any
) -> Use:
    return _use(weight, bias, partial(F.instance_norm, input, **rest))


@rule(F.group_norm)
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **rest: Any,
) -> Use:
    return _use(weight, bias, partial(F.group_norm, input, num_groups, **rest))


def _over_last_dimensions(
    function: Callable[..., Tensor],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **rest: Any,
) -> Use | None:
    if input.ndim == len(normalized_shape):  # no batch
        return None
    normalised = partial(function, input, normalized_shape, **rest)
    return _use(weight, bias, normalised, len(normalized_shape))


rule(F.layer_norm)(partial(_over_last_dimensions, F.layer_norm))
rule(F.rms_norm)(partial(_over_last_dimensions, F.rms_norm))

"""A loss for `remember` that needs no labels: the sum of the outputs, with random signs."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from orthokeep.errors import InputError

_LABELS = "labels", "label"


def signed_sum(outputs: Any, generator: torch.Generator | None = None) -> Tensor:
    """For each sample, the sum of its outputs with random signs. Give it to `remember` as the loss.

    On average its squared gradient is the sum of every output's, so a memory of it protects them
    all. Unlike a training loss, it does not vanish where the model is right.

    Args:
        outputs: A tensor with the samples first, or any nesting of tuples, lists and dicts of such
            tensors. Scalars, and whatever has no gradient, are left out.
        generator: Draws the signs, on the CPU. By default, torch's own does.
    """
    parts = [*_differentiable(outputs)]
    if not parts:
        raise InputError("the model's outputs hold no tensor that has both samples and a gradient")
    if len(sizes := {len(part) for part in parts}) > 1:
        raise InputError(
            f"the model's outputs differ in their first dimension, {sorted(sizes)}, which must be "
            "the samples; give `remember` a loss that passes only some of them to `signed_sum`"
        )
    sums = []
    for part in parts:
        part = part.reshape(len(part), -1).to(torch.promote_types(part.dtype, torch.float32))
        signs = torch.randint(2, part.shape, generator=generator, dtype=torch.int8)
        sums.append((part * signs.to(part.device).mul_(2).sub_(1)).sum(1))
    return torch.stack(sums).sum(0)


class SignedOutputs:
    """`remember`'s loss by default. It draws its own signs, so the memory is the same each time."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, model: nn.Module, batch: Any) -> Tensor:
        device = next(model.parameters()).device

        def moved(value: Any) -> Any:
            return value.to(device) if isinstance(value, Tensor) else value

        if not isinstance(batch, Mapping):
            inputs = batch[0] if isinstance(batch, tuple | list) else batch
            return signed_sum(model(moved(inputs)), self.generator)
        named = {key: moved(value) for key, value in batch.items() if key not in _LABELS}
        outputs, mask = model(**named), named.get("attention_mask")
        parts = [_without_padding(part, mask) for part in _differentiable(outputs)]
        return signed_sum(parts, self.generator)


def _without_padding(part: Tensor, mask: Tensor | None) -> Tensor:
    by_token = mask is not None and part.ndim == 3 and part.shape[:2] == mask.shape
    return part * mask[..., None] if mask is not None and by_token else part


def _differentiable(outputs: Any) -> Iterator[Tensor]:
    if isinstance(outputs, Tensor):
        if outputs.requires_grad and outputs.ndim:
            yield outputs
    elif isinstance(outputs, Mapping | tuple | list):
        for part in outputs.values() if isinstance(outputs, Mapping) else outputs:
            yield from _differentiable(part)

"""`nn.MultiheadAttention`, which hides its linear layers inside one function."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.core.capture.rules import recipe

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_INPUTS = ("query", "key", "value")


@recipe(F.multi_head_attention_forward)
def attention(run: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Apply the linear layers outside, and give the function identities in their place."""
    given = _SIGNATURE.bind(*args, **kwargs).arguments

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """With the samples first, as capturing prefers."""
        return run(F.linear, x.movedim(-2, 0), weight, bias).movedim(0, -2)

    inputs, bias = [given[name] for name in _INPUTS], given["in_proj_bias"]
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{name[0]}_proj_weight"] for name in _INPUTS]
        biases = [None] * 3 if bias is None else bias.chunk(3)
        projected = list(map(linear, inputs, weights, biases))
    else:
        whole = {x: linear(x, given["in_proj_weight"], bias) for x in dict.fromkeys(inputs)}
        projected = [whole[x].chunk(3, -1)[index] for index, x in enumerate(inputs)]

    like = projected[0]
    identity = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    bare: dict[str, Any] = {
        **dict(zip(_INPUTS, projected, strict=True)),
        **{f"{name}_proj_weight": identity for name in ("q", "k", "v", "out")},
        **dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias")),
        "use_separate_proj_weight": True,
    }
    mixed, attention_weights = F.multi_head_attention_forward(**given | bare)
    return linear(mixed, given["out_proj_weight"], given["out_proj_bias"]), attention_weights

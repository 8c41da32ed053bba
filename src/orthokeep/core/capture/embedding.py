"""Embeddings: a linear layer on one-hot inputs, whose covariance is therefore diagonal."""

import torch
import torch.nn.functional as F
from torch import Tensor

from orthokeep.core.capture.rules import Patches, Use, rule


@rule(F.embedding)
def embedding(input: Tensor, weight: Tensor, *_: object, **__: object) -> Use:
    def patches(deltas: Tensor) -> Patches:
        """For each entry, one input that stands for all the places where it was looked up."""
        squares = deltas.to(torch.promote_types(deltas.dtype, torch.float32)).square().sum(-1)
        totals = squares.new_zeros(len(weight)).index_add_(0, input.flatten(), squares.flatten())
        return Patches(totals.sqrt().view(1, -1, 1), None)

    return Use(weight, None, patches, "table", by_sample=False)

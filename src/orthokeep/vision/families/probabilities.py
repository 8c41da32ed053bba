"""Class probabilities in a model that has spare outputs."""

from collections.abc import Sequence

from torch import Tensor

from orthokeep.arrays import to_torch
from orthokeep.vision.runtime.outputs import is_spare, pooling_matrix


def pooling_of(outputs: Sequence[str]) -> Tensor | None:
    """None if there is no spare output."""
    return to_torch(pooling_matrix(outputs)) if any(map(is_spare, outputs)) else None


def pooled_by_class(probabilities: Tensor, outputs: Sequence[str]) -> Tensor:
    pooling = pooling_of(outputs)
    return probabilities if pooling is None else probabilities @ pooling.to(probabilities)


def of_reported(probabilities: Tensor, outputs: Sequence[str]) -> Tensor:
    """Without the columns of the spare outputs."""
    own = [index for index, name in enumerate(outputs) if not is_spare(name)]
    return probabilities if len(own) == len(outputs) else probabilities[:, own]

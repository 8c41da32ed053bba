"""Class probabilities in a model that has spare outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orthokeep.vision.runtime.outputs import destinations, is_spare


def pooled_by_class(probabilities: Tensor, outputs: Sequence[str]) -> Tensor:
    """A merged output's share goes to its class. It is a product, so that it exports."""
    if not any(map(is_spare, outputs)):
        return probabilities
    pooling = torch.eye(len(outputs))[destinations(outputs).tolist()]
    return probabilities @ pooling.to(probabilities)


def of_reported(probabilities: Tensor, outputs: Sequence[str]) -> Tensor:
    """Without the columns of the spare outputs."""
    own = [index for index, name in enumerate(outputs) if not is_spare(name)]
    return probabilities if len(own) == len(outputs) else probabilities[:, own]

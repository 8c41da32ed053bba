"""Adding class outputs to a layer."""

import torch
from torch import nn

from orthokeep.errors import InputError

ClassLayer = nn.Linear | nn.Conv2d

HANDICAP = 4.0  # how far a new class's logit starts below the average class's


@torch.no_grad()
def grow(layer: ClassLayer, classes: int, more: int, each: int = 1, handicap: float = 0) -> None:
    """Add classes like the average one, to a layer whose rows are (anchors, classes, each)."""
    if len(layer.weight) % (classes * each):
        raise InputError(
            f"the {classes} class names do not fit a class layer with {len(layer.weight)} outputs; "
            'name every output, and if the last one means "no object", write an add_classes that '
            "keeps it last"
        )
    for name, below in (("weight", 0), ("bias", handicap)):
        if (old := getattr(layer, name)) is not None:
            rows = old.unflatten(0, (-1, classes, each))
            new = (rows.mean(1, keepdim=True) - below).repeat_interleave(more, 1)
            setattr(layer, name, nn.Parameter(torch.cat([rows, new], 1).flatten(0, 2)))
    size = "out_features" if isinstance(layer, nn.Linear) else "out_channels"
    setattr(layer, size, len(layer.weight))

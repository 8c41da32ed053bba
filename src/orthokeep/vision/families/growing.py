"""Adding class outputs to a layer, and giving layers weights of another size."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from orthokeep.errors import InputError

ClassLayer = nn.Linear | nn.Conv2d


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
    update_size(layer)


def assign(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Like `load_state_dict` for some of the weights, but their shapes may change."""
    for name, tensor in weights.items():
        owner, _, key = name.rpartition(".")
        held = getattr(module := network.get_submodule(owner), key)
        held.data = tensor.to(held, copy=True)
        update_size(module)


def update_size(module: nn.Module) -> None:
    """Make what a layer says of its size agree with its weight."""
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Conv2d):
        module.out_channels = len(module.weight)
        module.in_channels = module.weight.shape[1] * module.groups
    elif isinstance(module, nn.Embedding) and module.num_embeddings != len(module.weight):
        module.num_embeddings, module.padding_idx = len(module.weight), len(module.weight) - 1

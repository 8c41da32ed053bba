"""The rows that a layer has for each class: adding to them, merging them, and pooling them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orthokeep.arrays import to_torch
from orthokeep.errors import InputError
from orthokeep.vision.models.outputs import is_spare, pooling_matrix
from orthokeep.vision.models.protocols import Replica, Steppable

ClassLayer = nn.Linear | nn.Conv2d


class ClassRows(NamedTuple):
    layer: Any  # with a `weight`, and perhaps a `bias`
    rows: Tensor  # (outputs, rows of each). Any other row belongs to no class.

    @classmethod
    def by_anchor(cls, layer: Any, classes: int) -> "ClassRows":
        return cls(layer, torch.arange(len(layer.weight)).view(-1, classes).T)

    @classmethod
    def by_class(cls, layer: Any, classes: int, each: int = 1) -> "ClassRows":
        return cls(layer, torch.arange(classes * each).view(classes, each))


@torch.no_grad()
def grow(layer: ClassLayer, classes: int, more: int, each: int = 1, bias_offset: float = 0) -> None:
    """Add classes like the average one, to a layer whose rows are (anchors, classes, each)."""
    if len(layer.weight) % (classes * each):
        raise InputError(
            f"the {classes} class names do not fit a class layer with {len(layer.weight)} outputs; "
            'name every output, and if the last one means "no object", write an add_classes that '
            "keeps it last"
        )
    for name, below in (("weight", 0), ("bias", bias_offset)):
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


def row_shares(replicas: Sequence[Replica[Steppable]]) -> list[Tensor]:
    """For each replica's outputs. A new class's rows are the mean of those who have it."""
    having = Counter(output for replica in replicas for output in replica.outputs)
    return [
        torch.tensor([one.share if n < one.known else 1 / having[n] for n in one.outputs])
        for one in replicas
    ]


@torch.no_grad()
def add_changes(merged: Steppable, replicas: Sequence[Replica[Steppable]]) -> None:
    learning = {name: p for name, p in merged.model.named_parameters() if p.requires_grad}
    start, places = {name: p.clone() for name, p in learning.items()}, _rows_by_name(merged)
    for replica, by_output in zip(replicas, row_shares(replicas), strict=True):
        theirs, own_rows = (
            dict(replica.adapter.model.named_parameters()),
            _rows_by_name(replica.adapter),
        )
        for name, weight in learning.items():
            if name not in places:
                weight.add_(theirs[name] - start[name], alpha=replica.share)
                continue
            # A last row for "no object" belongs to no class, and moves as the layer grows.
            last = torch.arange(own_rows[name].numel(), len(theirs[name]))
            source = torch.cat([own_rows[name].flatten(), last])
            moved = last + len(weight) - len(theirs[name])
            target = torch.cat([places[name][replica.outputs].flatten(), moved])
            each = by_output.repeat_interleave(own_rows[name].shape[1])
            each = torch.cat([each, torch.full([len(last)], replica.share)]).to(weight)
            change = theirs[name][source] - start[name][target]
            weight[target] += each.view(-1, *[1] * (weight.ndim - 1)) * change


def _rows_by_name(network: Steppable) -> dict[str, Tensor]:
    rows = {p: own for layer, own in network.class_rows() for p in layer.parameters()}
    return {name: rows[p] for name, p in network.model.named_parameters() if p in rows}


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

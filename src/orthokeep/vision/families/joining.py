"""Joining the weights that several copies of one model have learned by steps."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from orthokeep.vision.families.pupils import Pupil
from orthokeep.vision.families.types import ClassRows


class Network(Protocol):
    classes: list[str]

    @property
    def model(self) -> nn.Module: ...

    def class_rows(self) -> list[ClassRows]: ...


def row_shares(pupils: Sequence[Pupil[Network]]) -> list[Tensor]:
    """For each pupil's outputs. A new class's rows are the mean of those who have it."""
    having = Counter(output for pupil in pupils for output in pupil.outputs)
    return [
        torch.tensor([one.share if n < one.known else 1 / having[n] for n in one.outputs])
        for one in pupils
    ]


@torch.no_grad()
def add_changes(joined: Network, pupils: Sequence[Pupil[Network]]) -> None:
    learning = {name: p for name, p in joined.model.named_parameters() if p.requires_grad}
    start, places = {name: p.clone() for name, p in learning.items()}, _rows_by_name(joined)
    for pupil, by_output in zip(pupils, row_shares(pupils), strict=True):
        theirs, own_rows = (
            dict(pupil.adapter.model.named_parameters()),
            _rows_by_name(pupil.adapter),
        )
        for name, weight in learning.items():
            if name not in places:
                weight.add_(theirs[name] - start[name], alpha=pupil.share)
                continue
            # A last row for "no object" belongs to no class, and moves as the layer grows.
            last = torch.arange(own_rows[name].numel(), len(theirs[name]))
            source = torch.cat([own_rows[name].flatten(), last])
            moved = last + len(weight) - len(theirs[name])
            target = torch.cat([places[name][pupil.outputs].flatten(), moved])
            each = by_output.repeat_interleave(own_rows[name].shape[1])
            each = torch.cat([each, torch.full([len(last)], pupil.share)]).to(weight)
            change = theirs[name][source] - start[name][target]
            weight[target] += each.view(-1, *[1] * (weight.ndim - 1)) * change


def _rows_by_name(network: Network) -> dict[str, Tensor]:
    rows = {p: own for layer, own in network.class_rows() for p in layer.parameters()}
    return {name: rows[p] for name, p in network.model.named_parameters() if p in rows}

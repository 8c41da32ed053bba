"""Merging what several copies of one YOLO have learned, in a network that is no larger."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orthokeep.core.memory.blending import blended
from orthokeep.errors import InputError
from orthokeep.vision.models.protocols import Replica
from orthokeep.vision.models.yolo.network import Extended


@torch.no_grad()
def merge(joined: Extended, replicas: Sequence[Replica[Any]]) -> None:
    """`joined` is the base, with disabled rows for all the replicas' classes."""
    models: list[Extended] = [replica.adapter.model for replica in replicas]
    if any(one.layout != joined.layout for one in models):
        raise InputError(
            "a model that release 0.1 taught has other layers than its base, and cannot be merged; "
            "give the base that lesson again"
        )
    known = len(joined.vetoes)
    for vetoes in (one.vetoes for one in models):
        joined.vetoes.extend(vetoes.weight[known:], vetoes.bias[known:], vetoes.classes[known:])
    theirs = [one.original_class_layers() for one in models]
    for own, *others in zip(joined.original_class_layers(), *theirs, strict=True):
        assert own.bias is not None  # which holds the thresholds
        own.bias.copy_(_mean_of_changed(own.bias, [one.bias for one in others]))

    taught = [
        replica
        for replica, model in zip(replicas, models, strict=True)
        if not model.student.learning()[0].weight.equal(joined.student.learning()[0].weight)
    ]
    if taught:
        _merge_students(joined, taught)


def _merge_students(joined: Extended, replicas: Sequence[Replica[Any]]) -> None:
    """A class's rows come from those who taught it. The memories say how to blend the rest."""
    student, states = joined.student, [one.adapter.model.student.state_dict() for one in replicas]
    last = {one for layer in student.class_layers() for one in layer.parameters()}
    changes: list[dict[str, Tensor]] = [{} for _ in replicas]
    for name, weight in student.named_parameters():
        if weight in last:
            each = [weight.clone() for _ in replicas]
            for own, replica, state in zip(each, replicas, states, strict=True):
                own[replica.outputs] = state[name]
            weight.copy_(_mean_of_changed(weight, each))
        else:
            for change, state in zip(changes, states, strict=True):
                change[f"student.{name}"] = state[name] - weight
    for name, blend in blended(changes, [one.memory for one in replicas]).items():
        joined.get_parameter(name).add_(blend)
    for name, moments in student.named_buffers():
        if moments.is_floating_point():
            moments.copy_(torch.stack([state[name] for state in states]).mean(0))
    student.active.fill_(1)


def _mean_of_changed(start: Tensor, each: Sequence[Tensor]) -> Tensor:
    changes = torch.stack([*each]) - start
    return start + changes.sum(0) / changes.count_nonzero(0).clamp(min=1)

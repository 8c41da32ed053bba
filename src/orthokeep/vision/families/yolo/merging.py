"""Joining what several copies of one YOLO have learned, in a network that is no larger."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from orthokeep.core.memory.blending import blended
from orthokeep.errors import InputError
from orthokeep.vision.families.pupils import Pupil
from orthokeep.vision.families.yolo.network import Extended


@torch.no_grad()
def join(joined: Extended, pupils: Sequence[Pupil[Any]]) -> None:
    """`joined` is the base, with silent rows for all the pupils' classes."""
    models: list[Extended] = [pupil.adapter.model for pupil in pupils]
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
        pupil
        for pupil, model in zip(pupils, models, strict=True)
        if not model.student.learning()[0].weight.equal(joined.student.learning()[0].weight)
    ]
    if taught:
        _join_students(joined, taught)


def _join_students(joined: Extended, pupils: Sequence[Pupil[Any]]) -> None:
    """A class's rows come from those who taught it. The memories say how to blend the rest."""
    student, states = joined.student, [one.adapter.model.student.state_dict() for one in pupils]
    last = {one for layer in student.class_layers() for one in layer.parameters()}
    changes: list[dict[str, Tensor]] = [{} for _ in pupils]
    for name, weight in student.named_parameters():
        if weight in last:
            each = [weight.clone() for _ in pupils]
            for own, pupil, state in zip(each, pupils, states, strict=True):
                own[pupil.outputs] = state[name]
            weight.copy_(_mean_of_changed(weight, each))
        else:
            for change, state in zip(changes, states, strict=True):
                change[f"student.{name}"] = state[name] - weight
    for name, blend in blended(changes, [one.memory for one in pupils]).items():
        joined.get_parameter(name).add_(blend)
    for name, moments in student.named_buffers():
        if moments.is_floating_point():
            moments.copy_(torch.stack([state[name] for state in states]).mean(0))
    student.active.fill_(1)


def _mean_of_changed(start: Tensor, each: Sequence[Tensor]) -> Tensor:
    changes = torch.stack([*each]) - start
    return start + changes.sum(0) / changes.count_nonzero(0).clamp(min=1)

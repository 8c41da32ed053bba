"""Joining the branches that several copies of one YOLO have learned, side by side.

Each pupil has grown features of its own from nothing, so their weights cannot be averaged. Instead
the joined branch is as wide as all of theirs together, and computes what each of them does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orthokeep.vision.families.growing import assign
from orthokeep.vision.families.joining import row_shares
from orthokeep.vision.families.pupils import Placement, Pupil
from orthokeep.vision.families.yolo.branch import Level, Moments
from orthokeep.vision.families.yolo.network import Extended


class _Part(NamedTuple):
    levels: list[Level]
    outputs: list[int]  # where its classes lie in the joined branch
    of_scores: Tensor  # its share in each of them
    of_steering: float


@torch.no_grad()
def side_by_side(joined: Extended, pupils: Sequence[Pupil[Any]]) -> list[Placement]:
    """`joined` is the base, with rows for all the pupils' classes."""
    known, levels, parts = pupils[0].known, joined.branch.each_level(), []
    for pupil, of_scores in zip(pupils, row_shares(pupils), strict=True):
        of_scores[:known] = 1 / len(pupils)
        own = pupil.adapter.model.branch.each_level()
        parts.append(_Part(own, pupil.outputs, of_scores, pupil.share))
    left = 1 - sum(pupil.share for pupil in pupils)
    if known > joined.original.nc and abs(left) > 1e-6:  # Each repeats the base's own steering.
        every = [*range(len(joined.outlets()[0].scores.weight))]
        parts.append(_Part(levels, every, torch.zeros(1), left))
    columns: dict[nn.Module, list[Tensor]] = {}
    coarser = [torch.arange(0)] * len(parts)
    for index in reversed(range(len(levels))):
        shared = sum(joined.branch.taps[index].channels)
        inputs = [torch.cat([torch.arange(shared), shared + own]) for own in coarser]
        mixed, coarser = _widen(levels[index], [one.levels[index] for one in parts], parts, inputs)
        columns |= {levels[index].mix: inputs, levels[index].look: mixed}
        for outlet in levels[index].each_outlet():
            columns |= {outlet.scores: coarser, outlet.steering: coarser}
    names = {module: f"{name}.weight" for name, module in joined.named_modules()}
    return [{names[m]: own[n] for m, own in columns.items()} for n in range(len(pupils))]


def _widen(
    level: Level, theirs: Sequence[Level], parts: Sequence[_Part], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns each part's channels after the level's two convolutions."""
    mixed = _in_a_row([one.mix.out_channels for one in theirs])
    features = _in_a_row([one.look.out_channels for one in theirs])
    states, ones = [one.state_dict() for one in theirs], [torch.ones(1)] * len(parts)

    def summed(
        layer: str, rows: Sequence[Any], columns: Sequence[Tensor], shares: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        height, width = (
            int(torch.cat([*map(torch.as_tensor, one)]).max()) + 1 for one in (rows, columns)
        )
        first = states[0][f"{layer}.weight"]
        weight, bias = first.new_zeros(height, width, *first.shape[2:]), first.new_zeros(height)
        for state, own, read, share in zip(states, rows, columns, shares, strict=True):
            own, share = torch.as_tensor(own), share.to(first)
            weight[own[:, None], read] += share.view(-1, 1, 1, 1) * state[f"{layer}.weight"]
            bias[own] += share * state.get(f"{layer}.bias", 0)
        both = {f"{layer}.weight": weight, f"{layer}.bias": bias}
        return {name: tensor for name, tensor in both.items() if name in states[0]}

    weights = summed("mix", mixed, inputs, ones) | summed("look", features, mixed, ones)
    for name in ("mixed.running", "looked.running", "activated.running"):
        weights[name] = torch.cat([state[name] for state in states], 1)
    for head, outlet in enumerate(level.each_outlet()):
        prefix, outputs = f"outlets.{head}", [one.outputs for one in parts]
        weights |= summed(f"{prefix}.scores", outputs, features, [one.of_scores for one in parts])
        box_rows = [torch.arange(outlet.steering.out_channels)] * len(parts)
        steering = [torch.tensor([one.of_steering]) for one in parts]
        weights |= summed(f"{prefix}.steering", box_rows, features, steering)
        for name in (f"{prefix}.logits.running", f"{prefix}.floored.running"):
            moments = Moments(outlet.scores.out_channels).running
            for state, own in zip(states, outputs, strict=True):
                noted = state[name].cpu()  # for the first of its added classes
                moments[:, own[outlet.original_classes :][: noted.shape[1]]] = noted
            weights[name] = moments[:, outlet.original_classes :]
    assign(level, weights)
    return mixed, features


def _in_a_row(widths: Sequence[int]) -> list[Tensor]:
    return list(torch.arange(sum(widths)).split(list(widths)))

"""From one batch's calls and losses to each layer's factors."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from orthokeep.core.capture.grouping import Grouping, as_used
from orthokeep.core.capture.rules import Patches
from orthokeep.core.capture.tracer import Call
from orthokeep.core.factors import Factors
from orthokeep.core.layer import Layer

Thin = Callable[[str, Patches, int], Patches]
_Found = dict[Tensor, Tensor]  # for a tensor, the gradient there


def _gradients(of: Tensor, at: Sequence[Tensor], weights: Tensor | None = None) -> _Found:
    found = torch.autograd.grad(of, at, weights, retain_graph=True, allow_unused=True)
    return {key: g.to_dense() for key, g in zip(at, found, strict=True) if g is not None}


class Backward:
    """Takes the cheapest exact way for each layer.

    1. Rules cover all its calls: the factors come from one backward pass for the whole batch.
    2. They do not: each sample's gradient comes from a backward pass through those calls alone.
    3. Rows of its outputs are not the samples: each sample needs a pass through the model.

    A method without `by_sample` only sums over positions, so 1 serves it whatever the rows are.
    """

    def __init__(
        self, grouping: Grouping, calls: list[Call], losses: Tensor, count: int, *, by_sample: bool
    ) -> None:
        """Only the first `count` samples are taken."""
        self.losses, self.count, self.by_sample = losses, count, by_sample
        self.taken = losses[:count]
        self.deltas = _gradients(self.taken.sum(), [call.end for call in calls])
        self.calls: dict[str, list[Call]] = {}
        for call in calls:
            if call.end in self.deltas:
                for name in dict.fromkeys(grouping.owners[key] for key in call.leaves):
                    self.calls.setdefault(name, []).append(call)
        self.layers = {name: grouping.layer(name, own) for name, own in self.calls.items()}
        self.ruled = {
            name
            for name, layer in self.layers.items()
            if all(self._covered(layer, call) for call in self.calls[name])
        }

    def positions(self, name: str) -> int:
        """For each sample, or 0 if the layer's factors have no deltas."""
        layer = self.layers[name]
        if name not in self.ruled or layer.form == "table":
            return 0
        outputs = sum(call.end.numel() for call in self.calls[name])
        return math.ceil(outputs / (len(self.losses) * math.prod(layer.shape[:2])))

    def factors(self, thin: Thin | None = None) -> Iterator[tuple[str, Factors, int]]:
        """With the number of samples that each holds."""
        one_by_one = []
        for name, calls in self.calls.items():
            if name in self.ruled and (len(self.losses) == 1 or not self.by_sample):
                yield name, self._from_rules(name, self.deltas, thin, pool=True), self.count
            elif len(self.losses) == 1 or not self._sample_rows.issuperset(calls):
                one_by_one.append(name)
            elif name in self.ruled:
                yield name, self._from_rules(name, self.deltas, pool=False), self.count
            else:
                for sample in range(self.count):
                    yield name, self._from_leaves(name, self._through_calls(name, sample), thin), 1

        ends = [end for name in one_by_one for end in self._ends(name)]
        for loss in self.taken if ends else ():
            found = _gradients(loss, ends)
            for name in one_by_one:
                if name in self.ruled:
                    yield name, self._from_rules(name, found, pool=True), 1
                else:
                    yield name, self._from_leaves(name, found, thin), 1

    def _covered(self, layer: Layer, call: Call) -> bool:
        enough = call.use and (call.use.by_sample or not self.by_sample)
        return bool(enough) and as_used(layer, call) == layer

    def _leaves(self, name: str, call: Call) -> dict[str, Tensor]:
        return {key: call.leaves[key] for key in self.layers[name].parameters if key in call.leaves}

    def _ends(self, name: str) -> list[Tensor]:
        if name in self.ruled:
            return [call.end for call in self.calls[name]]
        return [leaf for call in self.calls[name] for leaf in self._leaves(name, call).values()]

    @cached_property
    def _sample_rows(self) -> set[Call]:
        """The calls whose output's row i serves sample i alone.

        Sizes cannot tell: a layer may run on boxes, or on sequences with the batch second. But
        where it holds, weighting each sample's loss weights its row of the gradient alike.
        """
        samples, count = len(self.losses), self.count
        weights = torch.randperm(samples, generator=torch.Generator().manual_seed(0))
        weights = (1 + weights / samples).to(self.losses)
        calls = {call for own in self.calls.values() for call in own if call.outputs is not None}
        weighted = _gradients(self.taken, list(self.deltas), weights[:count])
        tolerance = max(torch.finfo(delta.dtype).eps for delta in self.deltas.values()) ** 0.5

        def holds(end: Tensor) -> bool:
            if end.ndim < 2 or len(end) != samples:
                return False
            expected = self.deltas[end].flatten(1) * weights[:, None].to(end)
            return bool((weighted[end].flatten(1) - expected).norm() <= tolerance * expected.norm())

        return {call for call in calls if holds(call.end)}

    def _through_calls(self, name: str, sample: int) -> _Found:
        found: _Found = {}
        for call in self.calls[name]:
            own = torch.zeros_like(call.end)
            own[sample] = self.deltas[call.end][sample]
            found |= _gradients(call.end, [*self._leaves(name, call).values()], own)
        return found

    def _from_leaves(self, name: str, found: _Found, thin: Thin | None) -> Factors:
        """The general fallback: one sample's whole gradient."""
        layer, sums = self.layers[name], dict[str, Tensor]()
        for call in self.calls[name]:
            for key, leaf in self._leaves(name, call).items():
                part = _precise(found[leaf] if leaf in found else torch.zeros_like(leaf))
                sums[key] = sums[key] + part if key in sums else part
        patches = Patches(layer.join(sums).transpose(0, 1)[None], None)
        return Factors((thin(name, patches, 1) if thin else patches).inputs.transpose(1, 2), None)

    @torch.no_grad()
    def _from_rules(
        self, name: str, found: _Found, thin: Thin | None = None, *, pool: bool
    ) -> Factors:
        """Pooling keeps each sample's positions together, also where the batch came second."""
        parts = []
        for call in self.calls[name]:
            assert call.use
            deltas = found[call.end] if call.end in found else torch.zeros_like(call.end)
            patches = call.use.patches(deltas)
            if self.count < len(self.losses) and call in self._sample_rows:
                patches = Patches(*(p if p is None else p[: self.count] for p in patches))  # type: ignore[arg-type]
            first, *others = (size == len(self.losses) for size in patches.places)
            if pool and not first and any(others[:1]):
                patches = Patches(*(p if p is None else p.transpose(0, 1) for p in patches))  # type: ignore[arg-type]
            patches = thin(name, patches, self.count) if thin else patches
            parts.append(_copied(patches, self.layers[name], call))
        if len({len(part.inputs) for part in parts}) > 1:
            parts = [part.pooled() for part in parts]
        whole = parts[0] if len(parts) == 1 else _side_by_side(parts)
        return whole.pooled() if pool else whole


def _side_by_side(parts: Sequence[Factors]) -> Factors:
    sides = [part.deltas for part in parts if part.deltas is not None]
    inputs = torch.cat([part.inputs for part in parts], 2)
    return Factors(inputs, torch.cat(sides, 2) if sides else None)


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _copied(patches: Patches, layer: Layer, call: Call) -> Factors:
    """The patches as whole tensors, with the columns of each of the layer's parameters."""
    assert call.use
    samples, *positions = patches.places
    leading = samples, math.prod(positions), layer.shape.groups
    like = _precise(next(iter(call.leaves.values())).new_empty(0))
    inputs = like.new_empty(samples, leading[2], leading[1], layer.shape.columns)
    blocks = inputs.transpose(1, 2).split_with_sizes(layer.widths, 3)
    for key, block in zip(layer.parameters, blocks, strict=True):
        if key not in call.leaves:
            block.zero_()
        elif call.leaves[key] is call.use.bias:
            block.fill_(1)
        else:
            block.view(patches.inputs.shape).copy_(patches.inputs)
    if patches.deltas is None:
        return Factors(inputs, None)
    deltas = patches.deltas.to(like).reshape(*leading, layer.shape.rows)
    return Factors(inputs, deltas.transpose(1, 2))

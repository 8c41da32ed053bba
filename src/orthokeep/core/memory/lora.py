"""peft's low-rank adapters (LoRA), which add BAx to a frozen layer's output.

A has the layer's own inputs, so an `input` memory of either serves the other. A fresh adapter has
B = 0, so A may be replaced by AP without changing the model. With A's steps projected too, the
adapter then sees Px in place of x, and B is nearly free to learn.
"""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from orthokeep.core.layer import Layer
from orthokeep.core.memory.memory import Memory, header_of, states_of
from orthokeep.core.memory.methods.input import Input
from orthokeep.core.memory.settings import Settings
from orthokeep.core.modes import full_precision, has_bfloat16
from orthokeep.errors import InputError

_FIRST = re.compile(r"(?P<host>.*)\.lora_A\.(?P<adapter>[^.]+)")
_FRESH_ROW = 1 / 3  # the squared length of a row of A, as peft and torch draw it


def weight_of(module: str) -> str:
    return f"{module}.weight"


def pairs(parameters: Iterable[str]) -> dict[str, str]:
    """For each adapter, the names of its two modules: A, and B."""
    modules = [name.removesuffix(".weight") for name in parameters]
    found = filter(None, map(_FIRST.fullmatch, modules))
    return {one[0]: f"{one['host']}.lora_B.{one['adapter']}" for one in found}


def with_adapters(memory: Memory, parameters: Mapping[str, Tensor]) -> Memory:
    """Each A that came after the memory gets that of its layer, or of an earlier adapter there."""
    header = header_of(memory)
    layers, states = dict(header.layers), dict(states_of(memory))
    for name in pairs(parameters):
        weight, host = parameters[weight_of(name)], name.rpartition(".lora_A.")[0]
        earlier = [one for one in header.layers if one.startswith(f"{host}.lora_A.")]
        source = earlier[-1] if earlier else f"{host}.base_layer"
        if name in layers or source not in layers or not weight.requires_grad:
            continue
        if not isinstance(state := states[source], Input):
            raise InputError(
                f"a {memory.method!r} memory cannot protect an adapter that was added after it; "
                'use method="auto", or call `remember` on the model with its adapters'
            )
        layer, known = Layer(parameters={weight_of(name): tuple(weight.shape)}), layers[source]
        if known.shape.groups == 1 and known.widths[0] == layer.shape.columns:
            layers[name], states[name] = layer, state.of_first(layer.shape.columns)
    return Memory(header.model_copy(update={"layers": layers}), states)


@torch.no_grad()
def project_start(first: Tensor, state: Input, settings: Settings) -> None:
    with full_precision(state.like.device):
        first.copy_(state.project(first.flatten(1)[None].to(state.like), settings).view_as(first))


class SecondFactor:
    """B's projection. Its old inputs are Ax, whose covariance ACAᵀ follows A as it learns."""

    def __init__(self, first: Tensor, state: Input, settings: Settings) -> None:
        self.first, self.state, self.alpha = first, state, settings.shift * _FRESH_ROW
        self.seen, self.matrix = torch.empty(0), torch.empty(0)  # an A, and the P for it

    def __call__(self, gradient: Tensor) -> Tensor:
        first = self.first.detach().flatten(1).to(self.state.like)
        if not (len(self.seen) and torch.equal(first, self.seen)):
            self.seen, self.matrix = first.clone(), self._matrix(first)
        return gradient @ self.matrix

    def _matrix(self, first: Tensor) -> Tensor:
        (values,), (basis,), (rest,) = self.state.spectrum
        fast = basis.dtype == torch.bfloat16 and has_bfloat16(basis.device)
        along = (first.to(basis) @ basis.T).to(first) if fast else first @ basis.to(first).T
        shifted = (along * (values - rest)) @ along.T + rest * first @ first.T
        shifted.diagonal().add_(self.alpha)
        return (self.alpha * shifted.double().inverse()).to(first)

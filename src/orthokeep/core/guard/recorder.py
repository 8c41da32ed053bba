"""Projecting a layer's few inputs, where that is cheaper than projecting its gradient's many rows.

The gradient is δᵀx, so under `input` its projection is δᵀ(xP). But a loop may do anything to a
gradient before the step. So the recorded factors are used only if they are seen to explain it.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from orthokeep.core.capture.conv import convolution
from orthokeep.core.capture.linear import linear
from orthokeep.core.guard.hooks import attach
from orthokeep.core.layer import Layer
from orthokeep.core.memory.projectors import Projector

Recordable = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d

_OVERHEAD = 4e6  # of recording and checking, in multiplications
_ROUNDING = 100  # of a gradient, in units of the last place

_recorders: WeakKeyDictionary[nn.Module, list["Recorder"]] = WeakKeyDictionary()


def most_positions(layer: Layer, cost_of_a_row: float) -> int:
    """In one step, for the factors to be the cheaper way."""
    _, rows, columns = layer.shape
    return int((rows * cost_of_a_row - _OVERHEAD) / (cost_of_a_row + rows * columns))


class Recorder:
    """Keeps the inputs and output gradients of one step's calls of a module."""

    def __init__(self, module: Recordable, layer: Layer, most: int, until: ExitStack) -> None:
        self.module, self.weight, self.layer, self.most = module, module.weight, layer, most
        self.calls: list[tuple[Tensor, Tensor]] = []
        self.positions = 0
        generator = torch.Generator().manual_seed(0)
        self.probe = torch.randn(layer.shape.rows, generator=generator).to(module.weight.detach())
        _recorders.setdefault(module, []).append(self)
        until.callback(_recorders[module].remove, self)
        attach(module, _after_forward, until)

    def expect(self, inputs: Tensor, outputs: Tensor) -> None:
        own = self.module.weight is self.weight  # and not a stand-in, as under `torch.func`
        few = outputs.numel() <= self.most * len(self.probe)
        if own and few and outputs.dtype == self.probe.dtype:
            outputs.register_hook(partial(self._note, inputs.detach()))

    def _note(self, inputs: Tensor, deltas: Tensor | None) -> None:
        if deltas is not None:
            self.positions += deltas.numel() // len(self.probe)
            self.calls = [*self.calls, (inputs, deltas)] if self.positions <= self.most else []

    def clear(self) -> None:
        self.calls, self.positions = [], 0

    def project(self, gradients: Sequence[Tensor], by: Projector, out: Sequence[Tensor]) -> bool:
        """Fails unless the gradients are a multiple of δᵀx, as they still are after clipping."""
        factors = [self._factors(*call) for call in self.calls]
        if not factors or not all(factors):
            return False
        inputs, deltas = (_joined(side) for side in zip(*factors, strict=True))
        expected = deltas @ self.probe @ inputs
        found = _joined([self.probe @ one.reshape(len(one), -1) for one in gradients])
        scale = float(found @ expected / (expected @ expected))
        if not 0 < scale < math.inf:
            return False
        tolerance = _ROUNDING * torch.finfo(found.dtype).eps * float(found.norm())
        if not float(found.sub_(expected, alpha=scale).norm()) <= tolerance:
            return False
        parts = by(inputs[None])[0].split_with_sizes(self.layer.widths, 1)
        rows = (deltas.T * scale).to(parts[0])
        for part, whole in zip(parts, out, strict=True):
            if part.dtype == whole.dtype and whole.is_contiguous():
                torch.mm(rows, part, out=whole.view(len(rows), -1))
            else:
                whole.copy_((rows @ part).view(whole.shape))
        return True

    def _factors(self, inputs: Tensor, deltas: Tensor) -> tuple[Tensor, ...]:
        """With one row for each position. Empty for a call that is not of the usual form."""
        module, (_, rows, columns) = self.module, self.layer.shape
        if isinstance(module, nn.Linear):
            use = linear(inputs, module.weight)
        else:
            geometry = module.stride, module.padding, module.dilation
            use = convolution(inputs, module.weight, None, *geometry)
        if use is None:
            return ()
        patches, width = use.patches(deltas), self.layer.widths[0]
        if patches.deltas is None or patches.inputs.numel() * rows != deltas.numel() * width:
            return ()
        whole = deltas.new_empty(deltas.numel() // rows, columns)
        whole[:, :width].view(patches.inputs.shape).copy_(patches.inputs)
        whole[:, width:] = 1
        return whole, patches.deltas.reshape(-1, rows)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([*parts]) if len(parts) > 1 else parts[0]


def _after_forward(module: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> None:
    if not is_scripting():  # noqa: SIM102  (TorchScript skips only this form)
        if not torch.compiler.is_compiling() and type(outputs) is Tensor and outputs.requires_grad:
            for recorder in _recorders.get(module, ()) if inputs else ():
                recorder.expect(inputs[0], outputs)

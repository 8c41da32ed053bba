"""Branches that start at zero, such as a fresh LoRA adapter or a gate on a residual block.

While a gate is zero, the layers before it have no gradient, though they will matter once it moves.
So it is moved a little, at random, while the memory is gathered.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from orthokeep.core.capture.grouping import Grouping
from orthokeep.core.capture.tracer import Call

_NUDGE = 1e-3


class ZeroStart:
    def __init__(self, grouping: Grouping, until: ExitStack) -> None:
        self.owners, self.until = grouping.owners, until
        self.closed: Mapping[str, Tensor] = {
            name: parameter
            for name, parameter in grouping.parameters.items()
            if "bias" not in name.rpartition(".")[2] and not parameter.any()
        }
        self.hidden: set[str] = set()  # the layers that were behind a gate
        self.generator = torch.Generator().manual_seed(0)

    def opened(self, calls: Sequence[Call], losses: Tensor) -> bool:
        """Whether gates were opened, so that the batch must run again. There may be more behind."""
        if not (self.closed and losses.requires_grad):
            return False
        names, leaves = zip(*(pair for call in calls for pair in call.leaves.items()), strict=True)
        found = torch.autograd.grad(losses.sum(), leaves, retain_graph=True, allow_unused=True)
        used = [(name, one) for name, one in zip(names, found, strict=True) if one is not None]
        live = {name for name, gradient in used if gradient.to_dense().any()}
        hidden = {self.owners[name] for name, _ in used} - {self.owners[name] for name in live}
        gates = [self.closed[name] for name in self.closed if name in live] if hidden else []
        for gate in gates:
            gate.data.copy_(_NUDGE * torch.randn(gate.shape, generator=self.generator))
            self.until.callback(gate.data.zero_)
        self.hidden |= hidden if gates else set()
        self.closed = {name: p for name, p in self.closed.items() if gates and name not in live}
        return bool(gates)

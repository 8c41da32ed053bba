"""Noticing an optimizer that moves the weights without ever calling a `step` that we guard."""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import Tensor

from orthokeep.errors import warn

_MOVES = 3  # Sharpness-aware optimizers move the weights once before they step.
_WATCHED = 4  # parameters at each end of the model


class BypassWatch:
    """Compares a few parameters at each backward pass, until it is closed by the first step."""

    def __init__(self, parameters: Sequence[Tensor], optimizer_name: str) -> None:
        self.optimizer_name, self.hooks = optimizer_name, ExitStack()
        self.norms: dict[Tensor, set[float]] = {}
        for parameter in {*parameters[:_WATCHED], *parameters[-_WATCHED:]}:
            self.hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._compare))

    def close(self) -> None:
        self.hooks.close()

    def _compare(self, parameter: Tensor) -> None:
        if not self.optimizer_name:
            return
        seen = self.norms.setdefault(parameter, set())
        seen.add(float(parameter.detach().cpu().double().norm()))
        if len(seen) > _MOVES:
            name, self.optimizer_name = self.optimizer_name, ""
            warn(
                f"the weights are changing, but the protected {name}'s `step` has not been "
                "called, so nothing is protected; protect the optimizer whose `step` moves them"
            )

"""Making BatchNorm use its stored statistics, even after `model.train()`."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from orthokeep.core.guard.hooks import attach
from orthokeep.core.modes import keeps_statistics


def hold_statistics(model: nn.Module, until: ExitStack) -> None:
    modules = [*filter(keeps_statistics, model.modules())]
    for module in modules:
        attach(module, _pause, until, before=True)
        attach(module, _resume, until)
    if modules:
        torch.compiler.reset()  # Compiled code notices a hook that goes, but not one that comes.


def _pause(module: nn.Module, inputs: tuple[Tensor]) -> None:
    if not is_scripting():
        module._orthokeep_training, module.training = module.training, False  # type: ignore[assignment]


def _resume(module: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> None:
    if not is_scripting():
        module.training = getattr(module, "_orthokeep_training", module.training)

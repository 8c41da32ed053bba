"""`protect`: make an optimizer take only the steps that a memory allows."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from orthokeep.core.guard.batch_norm import hold_statistics
from orthokeep.core.guard.guard import Guard
from orthokeep.core.guard.layer import unmark_momentum
from orthokeep.core.memory.memory import Memory
from orthokeep.core.modes import unwrapped
from orthokeep.errors import InputError

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_undo: weakref.WeakKeyDictionary[Optimizer, Callable[[], object]] = weakref.WeakKeyDictionary()


def protect(optimizer: AnyOptimizer, model: nn.Module, memory: Memory) -> AnyOptimizer:
    """Project every step that `optimizer` takes, until `unprotect`, and return the optimizer.

    The step itself is projected, so momentum and weight decay cannot get around the memory. If the
    optimizer wraps others, their steps are projected too. BatchNorm uses its stored statistics
    meanwhile. Protecting again replaces the memory.
    """
    stepping, model = _with_wrapped(optimizer), unwrapped(model)
    if not stepping:
        raise InputError(f"{type(optimizer).__name__} is no torch optimizer, and holds none")
    if any(isinstance(one, LBFGS) for one in stepping):
        raise InputError("LBFGS moves the weights within its step, and cannot be protected")
    guard, hooks = Guard(stepping[0], model, memory), ExitStack()
    unprotect(optimizer)
    hooks.callback(guard.close)
    hold_statistics(model, until=hooks)
    undo = weakref.finalize(stepping[-1], hooks.close)
    for one in stepping:
        hooks.enter_context(one.register_step_pre_hook(torch.compiler.disable(guard.before_step)))
        hooks.enter_context(one.register_step_post_hook(torch.compiler.disable(guard.after_step)))
        _undo[one] = undo
    return optimizer


def unprotect(optimizer: Optimizer) -> None:
    """Undo `protect`. An optimizer that is not protected stays as it is."""
    for one in _with_wrapped(optimizer):
        if undo := _undo.pop(one, None):
            undo()
            unmark_momentum(one.state.values())


def _with_wrapped(optimizer: object, outer: tuple[object, ...] = ()) -> list[Optimizer]:
    """It and the optimizers that it holds, outermost first, as far as their steps take hooks.

    accelerate's and Lightning's wrappers only pass their steps on. Others, such as sharpness-aware
    optimizers, step an inner one from a method with another name.
    """
    held = getattr(optimizer, "__dict__", {})
    found = [optimizer] if isinstance(optimizer, Optimizer) and "defaults" in held else []
    for value in held.values():
        for one in value if isinstance(value, list | tuple) else [value]:
            if isinstance(one, Optimizer) and all(one is not seen for seen in (optimizer, *outer)):
                found += _with_wrapped(one, (optimizer, *outer))
    return [*dict.fromkeys(found)]

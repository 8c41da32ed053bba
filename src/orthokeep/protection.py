"""`protect`: make an optimizer take only the steps that a memory allows."""

import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Optimizer

from orthokeep.errors import InputError, listing
from orthokeep.memory.memory import Memory, fitted, header_of
from orthokeep.modes import hold_statistics

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_undo: weakref.WeakKeyDictionary[Optimizer, Callable[[], object]] = weakref.WeakKeyDictionary()


def protect(optimizer: AnyOptimizer, model: nn.Module, memory: Memory) -> AnyOptimizer:
    """Project every step that `optimizer` takes, until `unprotect`, and return the optimizer.

    The step itself is projected, so momentum and weight decay cannot get around the memory.
    BatchNorm uses its stored statistics meanwhile. Protecting again replaces the memory.
    """
    if isinstance(optimizer, LBFGS):
        raise InputError("LBFGS moves the weights within its step, and cannot be protected")
    guard = _Guard(model, memory)
    guard.check(optimizer)
    unprotect(optimizer)
    hooks = ExitStack()
    hooks.enter_context(optimizer.register_step_pre_hook(guard.before_step))
    hooks.enter_context(optimizer.register_step_post_hook(guard.after_step))
    hold_statistics(model, until=hooks)
    _undo[optimizer] = weakref.finalize(optimizer, hooks.close)
    return optimizer


def unprotect(optimizer: Optimizer) -> None:
    """Undo `protect`. An optimizer that is not protected stays as it is."""
    if undo := _undo.pop(optimizer, None):
        undo()


class _Guard:
    def __init__(self, model: nn.Module, memory: Memory) -> None:
        self.memory = fitted(memory, model)
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        self.known = header_of(memory).parameter_names()
        self.moving: dict[str, Tensor] = {}
        self.start: dict[str, Tensor] = {}
        self.raw_gradients: dict[str, Tensor] = {}

    def check(self, optimizer: Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        names = {self.names[p] for p in parameters if p in self.names and p.requires_grad}
        strangers = sum(p not in self.names for p in parameters)
        if strangers and self.known - names:
            raise InputError(
                f"{strangers} of the optimizer's parameters are not the model's; "
                "if a layer was replaced or grown, make the optimizer after that"
            )
        if unknown := names - self.known:
            warnings.warn(
                "these parameters were frozen or absent when the memory was made, and are not "
                f"protected: {listing(sorted(unknown))}",
                stacklevel=3,
            )
        for name, layer in header_of(self.memory).layers.items():
            if (left := layer.parameters.keys() - names) and len(left) < len(layer.parameters):
                raise InputError(
                    f"the memory protects the weight and bias of {name} together, but the "
                    f"optimizer does not train {listing(left)}; freeze it before `remember`"
                )

    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        named = (
            (self.names.get(p), p) for group in optimizer.param_groups for p in group["params"]
        )
        self.moving = {name: p for name, p in named if name in self.known and p.requires_grad}
        self.start = {name: p.detach().clone() for name, p in self.moving.items()}
        if isinstance(optimizer, SGD):  # its step is linear in the gradient
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            self._project_gradients()
            return None

        def projecting_closure() -> object:
            loss = closure()
            self._project_gradients()
            return loss

        return args[:1], kwargs | {"closure": projecting_closure}

    def _project_gradients(self) -> None:
        """An adaptive optimizer rescales each element, after which P·step may point uphill."""
        self.raw_gradients = {n: p.grad for n, p in self.moving.items() if p.grad is not None}
        for name, gradient in self.memory.project(self.raw_gradients).items():
            self.moving[name].grad = torch.empty_like(self.moving[name]).copy_(gradient)

    @torch.no_grad()
    def after_step(self, *_: object) -> None:
        steps = {name: p - self.start[name] for name, p in self.moving.items()}
        for name, step in self.memory.project(steps).items():
            self.moving[name].copy_(self.start[name].add_(step))
        for name, gradient in self.raw_gradients.items():
            self.moving[name].grad = gradient
        self.start, self.raw_gradients = {}, {}

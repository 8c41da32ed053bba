"""`protect`: make an optimizer take only the steps that a memory allows."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer

from orthokeep.core.guarded_layer import GuardedLayer
from orthokeep.core.memory.memory import Memory, fitted, header_of, states_of
from orthokeep.core.modes import full_precision, hold_statistics, unwrapped
from orthokeep.errors import InputError, listing, warn

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_undo: weakref.WeakKeyDictionary[Optimizer, Callable[[], object]] = weakref.WeakKeyDictionary()


def protect(optimizer: AnyOptimizer, model: nn.Module, memory: Memory) -> AnyOptimizer:
    """Project every step that `optimizer` takes, until `unprotect`, and return the optimizer.

    The step itself is projected, so momentum and weight decay cannot get around the memory.
    BatchNorm uses its stored statistics meanwhile. Protecting again replaces the memory.
    """
    if isinstance(optimizer, LBFGS):
        raise InputError("LBFGS moves the weights within its step, and cannot be protected")
    model = unwrapped(model)
    guard = _Guard(model, memory)
    guard.follow(optimizer)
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
        self.model, self.memory = model, memory
        self.trained: list[Tensor] = []
        self.signature: list[object] | None = None
        self.layers: list[GuardedLayer] = []
        self.raw_gradients: dict[Tensor, Tensor] = {}
        self.stepping = False

    def follow(self, optimizer: Optimizer) -> None:
        """Match the optimizer's parameters to the memory, again whenever they have changed."""
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        signature: list[object] = [(id(p), p.shape, p.dtype, p.device) for p in trained]
        if signature == self.signature:
            return
        memory = fitted(self.memory, self.model)
        header, own = header_of(memory), set(trained)
        parameters = {name: p for name, p in self.model.named_parameters() if p in own}
        _check(memory, set(parameters), strangers=len(own) - len(parameters))
        self.layers = [
            GuardedLayer(layer, states_of(memory)[name], header.settings, parameters)
            for name, layer in header.layers.items()
            if not parameters.keys().isdisjoint(layer.parameters)
        ]
        # Holding the parameters keeps their ids from being used again.
        self.trained, self.signature, self.stepping = trained, signature, False

    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self.follow(optimizer)
        if self.stepping and _overrides_a_step(type(optimizer)):  # and has called its parent's
            return None
        self.raw_gradients, self.stepping = {}, True
        with torch.no_grad():
            for layer in self.layers:
                layer.note_start()
        if isinstance(optimizer, SGD):  # its step is linear in the gradient
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            self._project_gradients(optimizer)
            return None

        def projecting_closure() -> object:
            loss = closure()
            self._project_gradients(optimizer)
            return loss

        return args[:1], kwargs | {"closure": projecting_closure}

    def _project_gradients(self, optimizer: Optimizer) -> None:
        """An adaptive optimizer rescales each element, after which P·step may point uphill."""
        undoes_scaling = isinstance(optimizer, Adam | AdamW)  # of single elements, as by `fisher`
        with self._algebra():
            for layer in self.layers:
                if not (undoes_scaling and layer.shrinkage):
                    self.raw_gradients |= layer.project_gradients()

    def after_step(self, *_: object) -> None:
        if not self.stepping:
            return
        with self._algebra():
            for layer in self.layers:
                layer.project_step()
        for parameter, gradient in self.raw_gradients.items():
            if parameter.grad is not None:
                parameter.grad = gradient
        self.raw_gradients, self.stepping = {}, False

    def _algebra(self) -> ExitStack:
        contexts = ExitStack()
        contexts.enter_context(torch.no_grad())
        for parameter in self.trained[:1]:
            contexts.enter_context(full_precision(parameter.device))
        return contexts


def _overrides_a_step(kind: type) -> bool:
    return sum("step" in vars(base) for base in kind.__mro__ if base is not Optimizer) > 1


def _check(memory: Memory, trained: set[str], strangers: int) -> None:
    header = header_of(memory)
    known = header.parameter_names()
    if strangers and known - trained:
        raise InputError(
            f"{strangers} of the optimizer's parameters are not the model's; "
            "if a layer was replaced or grown, make the optimizer after that"
        )
    if strangers:
        warn(f"{strangers} of the optimizer's parameters are not the model's, and not protected")
    if unknown := trained - known:
        warn(
            "these parameters were frozen or absent when the memory was made, and are not "
            f"protected: {listing(sorted(unknown), 30)}"
        )
    for name, layer in header.layers.items():
        if (left := layer.parameters.keys() - trained) and len(left) < len(layer.parameters):
            raise InputError(
                f"the memory protects the weight and bias of {name} together, but the "
                f"optimizer does not train {listing(left)}; freeze it before `remember`"
            )

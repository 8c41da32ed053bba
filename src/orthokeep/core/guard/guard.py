"""The hooks around an optimizer's step."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from inspect import currentframe
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from orthokeep.core.guard.bypass import BypassWatch
from orthokeep.core.guard.layer import GuardedLayer, unmark_momentum
from orthokeep.core.guard.matching import guarded_layers
from orthokeep.core.memory.memory import Memory
from orthokeep.core.modes import full_precision

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Guard:
    """Projects the gradient, the step, or both.

    Plain SGD's step is linear in the gradient, so projecting either gives the same, and the
    gradient is cheaper. An adaptive optimizer rescales each element, so it needs both: the step to
    keep the old task, and the gradient because P·step might otherwise point uphill.
    """

    def __init__(self, optimizer: Optimizer, model: nn.Module, memory: Memory) -> None:
        self.model, self.memory = model, memory
        self.trained: list[Tensor] = []
        self.signature: list[object] | None = None
        self.layers: list[GuardedLayer] = []
        self.started: set[str] = set()  # the LoRA adapters whose start has been projected
        self.recording = ExitStack()
        self.stepping: int | None = None  # the id of the outermost optimizer that is in a step
        self.nested = 0  # the steps that it has begun inside its own
        self.to_project: list[GuardedLayer] = []  # after this step
        self.raw_gradients: dict[Tensor, Tensor] = {}
        self.follow(optimizer)
        self.bypass = BypassWatch(self.trained, type(optimizer).__name__)

    def close(self) -> None:
        self.bypass.close()
        self.recording.close()

    def follow(self, optimizer: Optimizer) -> None:
        """Match the optimizer's parameters to the memory, again whenever they have changed."""
        trained = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        signature: list[object] = [(id(p), p.shape, p.dtype, p.device) for p in trained]
        if signature != self.signature:
            self.recording.close()
            self.layers = guarded_layers(
                self.model, self.memory, trained, self.started, self.recording
            )
            # Holding the parameters keeps their ids from being used again.
            self.trained, self.signature = trained, signature

    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if self.stepping and _within_step_of(self.stepping):  # a wrapper's, or a subclass's
            self.nested += 1
            return None
        self.follow(optimizer)
        self.bypass.close()
        self.stepping, self.nested, self.raw_gradients = id(optimizer), 0, {}
        plain = type(optimizer) is SGD
        self.to_project = [] if plain else self.layers
        with torch.no_grad():
            for layer in self.to_project:
                layer.note_start()
        prepare = self._prepare_sgd if plain else self._project_gradients
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            prepare(optimizer)
            return None

        def projecting_closure() -> object:
            loss = closure()
            prepare(optimizer)
            return loss

        return args[:1], kwargs | {"closure": projecting_closure}

    def _prepare_sgd(self, optimizer: Optimizer) -> None:
        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        with self._algebra():
            for layer in self.layers:
                if group := _linear_group(layer, groups):
                    if group["momentum"]:
                        layer.project_momentum(optimizer.state)
                    self.raw_gradients |= layer.project_gradients()
                else:
                    unmark_momentum(optimizer.state.get(p, {}) for p in layer.parameters.values())
                    layer.note_start()
                    self.to_project.append(layer)

    def _project_gradients(self, optimizer: Optimizer) -> None:
        undoes_scaling = isinstance(optimizer, Adam | AdamW)  # of single elements, as by `fisher`
        with self._algebra():
            for layer in () if isinstance(optimizer, SGD) else self.layers:
                if not (undoes_scaling and layer.shrinkage):
                    self.raw_gradients |= layer.project_gradients()

    def after_step(self, *_: object) -> None:
        if self.nested:
            self.nested -= 1
            return
        if self.to_project:
            with self._algebra():
                for layer in self.to_project:
                    layer.project_step()
        for parameter, gradient in self.raw_gradients.items():
            if parameter.grad is not None:
                parameter.grad = gradient
        for layer in self.layers:
            if layer.recorder:
                layer.recorder.clear()
        self.raw_gradients, self.to_project, self.stepping = {}, [], None

    @contextmanager
    def _algebra(self) -> Iterator[None]:
        device = self.trained[0].device if self.trained else torch.device("cpu")
        with torch.no_grad(), full_precision(device):
            yield


def _linear_group(
    layer: GuardedLayer, groups: Mapping[Tensor, dict[str, Any]]
) -> dict[str, Any] | None:
    """The layer's group under SGD, if projecting its gradient is the way to project its step."""
    group, *others = (groups[parameter] for parameter in layer.parameters.values())
    whole = len(layer.dense_gradients()) == len(layer.parameters)
    alike = all(other is group for other in others)
    return group if whole and alike and not group["weight_decay"] and layer.steady else None


def _within_step_of(optimizer_id: int) -> bool:
    """Only the stack can tell, since a step that raises an error never reaches `after_step`."""
    frames = (frame for frame, _ in walk_stack(currentframe()) if frame.f_code.co_name == "step")
    return any(id(frame.f_locals.get("self")) == optimizer_id for frame in frames)

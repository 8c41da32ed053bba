"""Projecting one layer's gradient and step, in place, inside a training loop."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from orthokeep.core.guard.recorder import Recorder
from orthokeep.core.layer import Layer
from orthokeep.core.memory.lora import SecondFactor
from orthokeep.core.memory.projectors import Elementwise, Projector

_MOMENTUM, _MARK = "momentum_buffer", "projected_by"  # keys in SGD's state


class GuardedLayer:
    def __init__(
        self, layer: Layer, project: Projector, like: Tensor, everything: Mapping[str, Tensor]
    ) -> None:
        self.layer, self.project, self.like = layer, project, like
        self.parameters = {name: everything[name] for name in layer.parameters}
        self.recorder: Recorder | None = None
        self.steady = not isinstance(project, SecondFactor)  # whether it is the same at each step
        self.shrinkage: dict[str, Tensor] = {}
        if isinstance(project, Elementwise):
            parts = layer.split(project.shrinkage).items()
            self.shrinkage = {name: part.to(everything[name].detach()) for name, part in parts}

    @cached_property
    def start(self) -> dict[str, Tensor]:
        return {name: torch.empty_like(p) for name, p in self.parameters.items()}

    @cached_property
    def gradients(self) -> dict[str, Tensor]:
        """Kept from step to step, since getting fresh pages takes as long as the products."""
        return {name: torch.empty_like(p) for name, p in self.parameters.items()}

    def note_start(self) -> None:
        for name, parameter in self.parameters.items():
            self.start[name].copy_(parameter)

    def dense_gradients(self) -> dict[str, Tensor]:
        found = ((name, p.grad) for name, p in self.parameters.items())
        return {name: g for name, g in found if g is not None and not g.is_sparse}

    def project_gradients(self) -> dict[Tensor, Tensor]:
        """Returns each parameter's gradient as it was. A sparse one has to stay so, and is left."""
        if not (raw := self.dense_gradients()):
            return {}
        if not self._from_factors(raw):
            for name, gradient in self._projected(raw).items():
                self.gradients[name].copy_(gradient)
        for name in raw:
            self.parameters[name].grad = self.gradients[name]
        return {self.parameters[name]: gradient for name, gradient in raw.items()}

    def _from_factors(self, raw: Mapping[str, Tensor]) -> bool:
        if not self.recorder or len(raw) < len(self.parameters):
            return False
        return self.recorder.project([*raw.values()], self.project, [*self.gradients.values()])

    def project_step(self) -> None:
        if self.shrinkage:  # in one pass over the weights
            for name, parameter in self.parameters.items():
                torch.lerp(self.start[name], parameter, self.shrinkage[name], out=parameter)
            return
        steps = {name: p.sub_(self.start[name]) for name, p in self.parameters.items()}
        for name, step in self._projected(steps).items():
            self.parameters[name].copy_(step).add_(self.start[name])

    def project_momentum(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        """What SGD gathered before. The mark goes into checkpoints, so this happens only once."""
        own = {name: states[p] for name, p in self.parameters.items()}
        if all(state.get(_MARK) == self.fingerprint for state in own.values()):
            return
        old = {name: one[_MOMENTUM] for name, one in own.items() if one.get(_MOMENTUM) is not None}
        projected = self._projected(old) if old else {}
        for name, buffer in old.items():
            buffer.copy_(projected[name])
        for state in own.values():
            state[_MARK] = self.fingerprint

    @cached_property
    def fingerprint(self) -> float:
        """Tells this projection from another memory's."""
        return float(self.project(self.like.new_ones(self.layer.shape)).to(self.like).sum())

    def _projected(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.shrinkage:
            return {name: tensor * self.shrinkage[name] for name, tensor in tensors.items()}
        return self.layer.split(self.project(self.layer.join(tensors).to(self.like)))


def unmark_momentum(states: Iterable[dict[str, Any]]) -> None:
    """From now on it gathers gradients that are not projected."""
    for state in states:
        state.pop(_MARK, None)

"""Projecting one layer's gradient and step, in place, inside a training loop."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from orthokeep.core.layer import Layer
from orthokeep.core.memory.base import LayerMemory
from orthokeep.core.memory.projectors import Elementwise
from orthokeep.core.memory.settings import Settings


class GuardedLayer:
    def __init__(
        self, layer: Layer, state: LayerMemory, settings: Settings, everything: Mapping[str, Tensor]
    ) -> None:
        self.layer, self.like = layer, state.like
        self.parameters = {name: everything[name] for name in layer.parameters}
        self.start = {name: torch.empty_like(p) for name, p in self.parameters.items()}
        # A budget caps the loaded memory too, so then it stays packed.
        unpacked = None if settings.budget else state.unpacked(layer.shape, settings)
        self.project = unpacked or partial(state.project, settings=settings)
        self.shrinkage: dict[str, Tensor] = {}
        if isinstance(unpacked, Elementwise):
            parts = layer.split(unpacked.shrinkage).items()
            self.shrinkage = {name: part.to(self.start[name]) for name, part in parts}

    def note_start(self) -> None:
        for name, parameter in self.parameters.items():
            self.start[name].copy_(parameter)

    def project_gradients(self) -> dict[Tensor, Tensor]:
        """Returns each parameter's gradient as it was. A sparse one has to stay so, and is left."""
        found = ((name, p.grad) for name, p in self.parameters.items())
        raw = {name: g for name, g in found if g is not None and not g.is_sparse}
        projected = self._projected(raw) if raw else {}
        for name in raw:
            parameter, gradient = self.parameters[name], projected[name]
            if gradient.stride() != parameter.stride() or gradient.dtype != parameter.dtype:
                gradient = torch.empty_like(parameter).copy_(gradient)
            parameter.grad = gradient
        return {self.parameters[name]: gradient for name, gradient in raw.items()}

    def project_step(self) -> None:
        if self.shrinkage:  # in one pass over the weights
            for name, parameter in self.parameters.items():
                torch.lerp(self.start[name], parameter, self.shrinkage[name], out=parameter)
            return
        steps = {name: p.sub_(self.start[name]) for name, p in self.parameters.items()}
        for name, step in self._projected(steps).items():
            self.parameters[name].copy_(step).add_(self.start[name])

    def _projected(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.layer.split(self.project(self.layer.join(tensors).to(self.like)))

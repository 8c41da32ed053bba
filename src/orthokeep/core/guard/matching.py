"""Matching an optimizer's parameters to a memory, and saying which of them it cannot protect."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from orthokeep.core.guard.layer import GuardedLayer
from orthokeep.core.guard.recorder import Recordable, Recorder, most_positions
from orthokeep.core.layer import Layer
from orthokeep.core.memory import lora
from orthokeep.core.memory.fitting import fitted
from orthokeep.core.memory.memory import Memory, empty_layers, header_of, states_of
from orthokeep.core.memory.methods.input import Input
from orthokeep.core.memory.projectors import RowWise
from orthokeep.core.modes import full_precision
from orthokeep.errors import InputError, listing, warn


def guarded_layers(
    model: nn.Module, memory: Memory, trained: Sequence[Tensor], started: set[str], until: ExitStack
) -> list[GuardedLayer]:
    """A fresh LoRA adapter's first factor is projected here, unless it is among `started`."""
    memory, own = fitted(memory, model), set(trained)
    header, states = header_of(memory), states_of(memory)
    everything = dict(model.named_parameters())
    parameters = {name: p for name, p in everything.items() if p in own}
    pairs = {
        second: first
        for first, second in lora.pairs(everything).items()
        if isinstance(states.get(first), Input) and lora.weight_of(second) in parameters
        if f"{second}.bias" not in everything
    }
    _check(memory, set(parameters), {*map(lora.weight_of, pairs)}, len(own) - len(parameters))
    used = {
        name: layer
        for name, layer in header.layers.items()
        if name not in pairs and not parameters.keys().isdisjoint(layer.parameters)
    }
    if empty := [names for name, names in empty_layers(memory).items() if name in used]:
        warn(f"these parameters' memory is empty, so they are not protected: {listing(empty, 30)}")

    layers, modules = {}, dict(model.named_modules())
    for name, layer in used.items():
        with torch.no_grad(), full_precision(states[name].like.device):
            project = states[name].projector(layer.shape, header.settings)
        layers[name] = GuardedLayer(layer, project, states[name].like, parameters)
        layers[name].recorder = _recorder(modules.get(name), layers[name], until)
    for second, first in pairs.items():
        state, (down, up) = states[first], (everything[lora.weight_of(n)] for n in (first, second))
        assert isinstance(state, Input)
        if first not in started and not up.any():
            lora.project_start(down, state, header.settings)
            started.add(first)
        layer = Layer(parameters={lora.weight_of(second): tuple(up.shape)})
        project = lora.SecondFactor(down, state, header.settings)
        layers[second] = GuardedLayer(layer, project, state.like, parameters)
    # A second factor's projection depends on the first, which must have taken its step by then.
    return [*layers.values()]


def _recorder(module: nn.Module | None, guarded: GuardedLayer, until: ExitStack) -> Recorder | None:
    """Only on a CPU, since a GPU would have to be waited for to check each gradient."""
    layer, project = guarded.layer, guarded.project
    if not (isinstance(module, Recordable) and isinstance(project, RowWise)):
        return None
    usual = type(module).__module__.startswith("torch.nn.modules.") and layer.form == "rows"
    precise = module.weight.dtype == guarded.like.dtype and module.weight.device.type == "cpu"
    weight_first = next(iter(guarded.parameters.values())) is module.weight
    most = most_positions(layer, project.cost)
    suits = usual and precise and weight_first and layer.groups == 1 and most > 0
    return Recorder(module, layer, most, until) if suits else None


def _check(memory: Memory, trained: set[str], followers: set[str], strangers: int) -> None:
    layers: Mapping[str, Layer] = header_of(memory).layers
    known = header_of(memory).parameter_names() | followers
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
    for name, layer in layers.items():
        if (left := layer.parameters.keys() - trained) and len(left) < len(layer.parameters):
            raise InputError(
                f"the memory protects the weight and bias of {name} together, but the "
                f"optimizer does not train {listing(left)}; freeze it before `remember`"
            )

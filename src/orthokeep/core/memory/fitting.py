"""Fitting a memory to a model: to its parameters' names, shapes and devices."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from orthokeep.core.layer import Layer
from orthokeep.core.memory.lora import with_adapters
from orthokeep.core.memory.memory import Memory, grown, header_of, states_of
from orthokeep.core.modes import algebra_device
from orthokeep.errors import InputError, listing

# What peft, torch.compile and activation checkpointing put into the names of what they wrap.
_WRAPPERS = re.compile(
    r"^base_model\.model\.|(?<![^.])"
    r"(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod|_checkpoint_wrapped_module)\."
)


def fitted(memory: Memory, model: nn.Module) -> Memory:
    """Another model's memory is refused."""
    parameters = dict(model.named_parameters())
    memory = _renamed(memory, parameters)
    known = header_of(memory).parameter_names()
    if missing := known - parameters.keys() - set(header_of(memory).free):
        extra = listing(name for name in parameters if name not in known)
        raise InputError(
            f"the memory is of another model: this one lacks {listing(sorted(missing))}"
            + (f", and has {extra}" if extra else "")
        )
    memory = grown(memory, {name: parameter.shape for name, parameter in parameters.items()})
    states = {
        name: states_of(memory)[name].to(
            algebra_device(parameters[next(iter(layer.parameters))].device)
        )
        for name, layer in header_of(memory).layers.items()
    }
    return with_adapters(Memory(header_of(memory), states), parameters)


def _renamed(memory: Memory, parameters: Mapping[str, Tensor]) -> Memory:
    """peft keeps a frozen original beside a module that it trains whole. The trained one counts."""
    by_training = sorted(parameters, key=lambda name: parameters[name].requires_grad)
    plain = {_WRAPPERS.sub("", name): name for name in by_training}

    def new(name: str) -> str:
        return name if name in parameters else plain.get(_WRAPPERS.sub("", name), name)

    header, layers, states = header_of(memory), {}, {}
    for name, layer in header.layers.items():
        first, state = next(iter(layer.parameters)), states_of(memory)[name]
        key = new(first) if name == first else new(first).rpartition(".")[0]
        renamed = {new(one): shape for one, shape in layer.parameters.items()}
        layers[key] = Layer(parameters=renamed, form=layer.form, groups=layer.groups)
        states[key] = state
    changes = {"layers": layers, "free": [*map(new, header.free)]}
    return Memory(header.model_copy(update=changes), states)

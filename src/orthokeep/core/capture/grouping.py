"""Sorting a model's trainable parameters into layers."""

import math
from collections.abc import Mapping, Sequence

from torch import nn

from orthokeep.core.capture.tracer import Call
from orthokeep.core.layer import Layer
from orthokeep.errors import InputError

_Shapes = dict[str, tuple[int, ...]]


class Grouping:
    """A weight and its bias make one layer. Any other parameter is a layer by itself."""

    def __init__(self, model: nn.Module, earlier: Mapping[str, Layer]) -> None:
        self.parameters = {
            n: p for n, p in model.named_parameters() if p.requires_grad and p.numel()
        }
        self._plain = _plain_layers({n: tuple(p.shape) for n, p in self.parameters.items()})
        self.owners = {key: name for name, one in self._plain.items() for key in one.parameters}
        self._settled = dict(earlier)
        for name in earlier.keys() & self._plain.keys():
            if earlier[name].parameters != self._plain[name].parameters:
                raise InputError(
                    f"{name} trains other parameters than the previous memory has of it"
                )

    def layer(self, name: str, calls: Sequence[Call]) -> Layer:
        """The form comes from the first calls that are seen, if their rules agree on one."""
        if name not in self._settled:
            first, *others = (as_used(self._plain[name], call) for call in calls)
            agreed = first if all(other == first for other in others) else None
            self._settled[name] = agreed or self._plain[name]
        return self._settled[name]


def as_used(layer: Layer, call: Call) -> Layer | None:
    """The layer in the form of the call's rule, if that covers the call's use of it."""
    if not (use := call.use):
        return None
    first, *second = (call.leaves.get(name) for name in layer.parameters)
    if not second and first is use.bias:
        form = "rows" if use.form == "columns" else use.form
        return Layer(parameters=layer.parameters, form=form, groups=use.groups)
    roles = zip((first, *second), (use.weight, use.bias), strict=False)
    if first is None or any(leaf is not None and leaf is not role for leaf, role in roles):
        return None
    result = Layer(parameters=layer.parameters, form=use.form, groups=use.groups)
    _, *bias = layer.parameters.values()
    return result if all(math.prod(b) == math.prod(result.shape[:2]) for b in bias) else None


def _plain_layers(shapes: _Shapes) -> dict[str, Layer]:
    """By name: the module's for a plain `weight` and `bias`, and otherwise the parameter's."""
    layers, paired = {}, set[str]()
    for name in sorted(shapes, key=lambda name: "bias" in name.rpartition(".")[2]):
        module, dot, own = name.rpartition(".")
        bias = module + dot + own.replace("weight", "bias")
        pair = _pair(name, bias, shapes) if bias != name and bias in shapes else None
        if name not in paired:
            single = shapes[name][1:] and shapes[name][0] > 1
            key = module if own in ("weight", "bias") and module not in layers else name
            layers[key] = pair or Layer(
                parameters={name: shapes[name]}, form="rows" if single else "flat"
            )
            paired.update(layers[key].parameters)
    return layers


def _pair(weight: str, bias: str, shapes: _Shapes) -> Layer | None:
    w, b = shapes[weight], shapes[bias]
    both = {weight: w, bias: b}
    if w == b:
        return Layer(parameters=both, form="scales")
    if b == w[:1]:
        return Layer(parameters=both)
    if len(w) > 1 and len(b) == 1 and b[0] % w[1] == 0 and w[0] % (b[0] // w[1]) == 0:
        return Layer(parameters=both, form="columns", groups=b[0] // w[1])
    return None

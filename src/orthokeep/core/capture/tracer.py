"""Noting every call of a torch function that is handed a trainable parameter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from orthokeep.core.capture.rules import RECIPES, RULES, Use


@dataclass(frozen=True, eq=False)
class Call:
    leaves: dict[str, Tensor]  # by parameter name, what the call was handed in its place
    outputs: Tensor | None = None  # None unless the result is one new tensor
    use: Use | None = None  # None unless a rule covers the call

    @property
    def end(self) -> Tensor:
        """Where to ask for the gradient. A call without outputs has one leaf."""
        return next(iter(self.leaves.values())) if self.outputs is None else self.outputs


class Tracer(TorchFunctionMode):
    """Hands each call an alias of the parameter, so that its share of the gradient stays apart.

    A use that cannot be seen, as in TorchScript or an RNN, reaches the parameter itself. So `calls`
    begins with one entry for each parameter, and no use is ever missed.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.calls = [Call({name: parameter}) for name, parameter in parameters.items()]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in RECIPES and torch.is_grad_enabled():
            return RECIPES[func](self._run, *args, **kwargs or {})
        return self._run(func, *args, **kwargs or {})

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = *args, *kwargs.values()
        handed = {self.names[id(value)]: value for value in arguments if id(value) in self.names}
        if not handed or not torch.is_grad_enabled():
            return function(*args, **kwargs)

        leaves = {name: parameter.detach().requires_grad_() for name, parameter in handed.items()}
        aliases = {id(handed[name]): leaf for name, leaf in leaves.items()}
        args = tuple(aliases.get(id(value), value) for value in args)
        kwargs = {key: aliases.get(id(value), value) for key, value in kwargs.items()}
        outputs = function(*args, **kwargs)

        for name, leaf in leaves.items():
            if outputs is leaf:  # as after `.to` with nothing to change
                return handed[name]
        in_place = any(outputs is value for value in arguments)
        if in_place or not (isinstance(outputs, Tensor) and outputs.requires_grad):
            self.calls += [Call({name: leaf}) for name, leaf in leaves.items()]
            return outputs
        each_once = sum(id(value) in aliases for value in arguments) == len(aliases)
        use = RULES[function](*args, **kwargs) if function in RULES and each_once else None
        self.calls.append(Call(leaves, outputs, use))
        return outputs.clone()  # so that an in-place activation cannot overwrite the record

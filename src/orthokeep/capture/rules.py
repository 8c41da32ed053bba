"""The registry of capture rules."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from orthokeep.layer import Factors

# From a module, its input and the gradient at its output, the factors of its weight's gradient.
Rule = Callable[[Any, Tensor, Tensor], Factors]

_RULES: dict[type[nn.Module], Rule] = {}


def rule(*kinds: type[nn.Module]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def rule_for(module: nn.Module) -> Rule | None:
    """The module's rule. A subclass has it only if it computes what its parent computes."""
    for kind, function in _RULES.items():
        if isinstance(module, kind) and type(module).forward is kind.forward:
            return function
    return None

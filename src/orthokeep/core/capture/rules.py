"""The registry of capture rules.

Rules belong to torch's functions, not to modules. So they also serve a subclass with a `forward`
of its own, a tied weight, and a parameter that is passed to such a function by hand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from orthokeep.core.layer import Form


class Patches(NamedTuple):
    """Factors as views, so that positions can be chosen before anything is copied."""

    inputs: Tensor  # (samples, *positions, groups, *columns)
    deltas: Tensor | None  # (samples, *positions, groups, rows); None if it is in `inputs` already

    @property
    def places(self) -> tuple[int, ...]:
        """(samples, *positions)"""
        return (self.inputs if self.deltas is None else self.deltas).shape[:-2]


class Use(NamedTuple):
    """How one call uses a weight and a bias."""

    weight: Tensor | None
    bias: Tensor | None
    patches: Callable[[Tensor], Patches]  # from the gradient at the call's output
    form: Form = "rows"
    groups: int = 1
    by_sample: bool = True  # false if the patches hold only sums over the batch


# A rule takes the arguments of its function. It gives None for a call that it does not cover.
Rule = Callable[..., Use | None]
# A recipe computes its function from simpler ones, which it runs through its first argument.
Recipe = Callable[..., Any]

RULES: dict[object, Rule] = {}
RECIPES: dict[object, Recipe] = {}

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _registering(table: dict[object, Any], keys: tuple[object, ...]) -> Callable[[Any], Any]:
    def register(function: _Function) -> _Function:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


def rule(*functions: object) -> Callable[[_Function], _Function]:
    return _registering(RULES, functions)


def recipe(*functions: object) -> Callable[[_Function], _Function]:
    return _registering(RECIPES, functions)

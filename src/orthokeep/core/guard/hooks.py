"""Forward hooks that stay behind when a model is copied or pickled.

So an average of the weights, or a copy of the best ones so far, is a plain model.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

Hook = Callable[..., None]

_OURS = "_orthokeep_"  # begins the name of whatever a hook keeps on its module
_TABLES = "_forward_pre_hooks", "_forward_hooks", "_forward_hooks_always_called"
_users: WeakKeyDictionary[nn.Module, Counter[Hook]] = WeakKeyDictionary()


def attach(module: nn.Module, hook: Hook, until: ExitStack, *, before: bool = False) -> None:
    """However many optimizers ask for a hook, the module has it once."""
    users = _users.setdefault(module, Counter())
    if not users[hook]:
        if before:
            module.register_forward_pre_hook(hook)
        else:
            module.register_forward_hook(hook, always_call=True)
    users[hook] += 1
    vars(module)["__getstate__"] = partial(_plain_state, module)  # `copy` and `pickle` ask this
    until.callback(_detach, module, hook)


def _detach(module: nn.Module, hook: Hook) -> None:
    _users[module] -= Counter([hook])
    if hook not in _users[module]:
        _remove(vars(module), hook)
    if not _users[module]:
        for key in [*filter(_is_ours, vars(module))]:
            del vars(module)[key]


def _plain_state(module: nn.Module) -> dict[str, Any]:
    state = type(module).__getstate__(module)
    state = {key: value for key, value in state.items() if not _is_ours(key)}
    state |= {name: state[name].copy() for name in _TABLES}
    for hook in _users.get(module, ()):
        _remove(state, hook)
    return state


def _is_ours(key: str) -> bool:
    return key == "__getstate__" or key.startswith(_OURS)


def _remove(state: dict[str, Any], hook: Hook) -> None:
    keys = [key for name in _TABLES for key, one in state[name].items() if one is hook]
    for name, key in product(_TABLES, keys):
        state[name].pop(key, None)

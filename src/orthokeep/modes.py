"""Making single layers behave as in evaluation, whatever mode their model is in."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

# Dropout that is applied inside another module, or that other libraries define (DropPath,
# DropBlock, StochasticDepth).
_DROPS_INSIDE = (_DropoutNd, nn.MultiheadAttention, nn.RReLU)
_DROP_NAMES = ("Dropout", "DropPath", "DropBlock", "StochasticDepth")


def _keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, _NormBase) and module.track_running_stats


def _drops(module: nn.Module) -> bool:
    return isinstance(module, _DROPS_INSIDE) or any(n in type(module).__name__ for n in _DROP_NAMES)


@contextmanager
def repeatable(model: nn.Module) -> Iterator[None]:
    """Run BatchNorm and dropout as in evaluation for a block."""
    changed = [m for m in model.modules() if m.training and (_keeps_statistics(m) or _drops(m))]
    for module in changed:
        module.training = False
    try:
        yield
    finally:
        for module in changed:
            module.training = True


# The hooks are plain functions that consult these, so a copy of a model takes inert hooks along.
_holds: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
_paused: WeakSet[nn.Module] = WeakSet()


def _pause(module: nn.Module, _: object) -> None:
    if module.training and _holds.get(module):
        module.training = False
        _paused.add(module)


def _resume(module: nn.Module, *_: object) -> None:
    if module in _paused:
        module.training = True
        _paused.remove(module)


def _release(module: nn.Module) -> None:
    _holds[module] -= 1


def hold_statistics(model: nn.Module, until: ExitStack) -> None:
    """Make BatchNorm use its stored statistics, even after `model.train()`."""
    for module in filter(_keeps_statistics, model.modules()):
        _holds[module] = _holds.get(module, 0) + 1
        until.callback(_release, module)
        until.enter_context(module.register_forward_pre_hook(_pause))
        until.enter_context(module.register_forward_hook(_resume, always_call=True))

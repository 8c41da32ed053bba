"""The conditions that a model runs under: no dropout, stored statistics, no wrappers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.overrides import TorchFunctionMode

# Dropout that is applied inside another module, or that other libraries define (DropPath,
# DropBlock, StochasticDepth).
_DROPS_INSIDE = (_DropoutNd, nn.MultiheadAttention, nn.RReLU)
_DROP_NAMES = ("Dropout", "DropPath", "DropBlock", "StochasticDepth")
_DROP_FUNCTIONS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout}


def unwrapped(model: nn.Module) -> nn.Module:
    """Without data-parallel and compiling wrappers, so that names are the same on the device."""
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def algebra_device(device: torch.device) -> torch.device:
    """Where the memory of a model on `device` lives. It needs float64, which Apple's GPU lacks."""
    return torch.device("cpu") if device.type == "mps" else device


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """For our own algebra, which a caller may have wrapped in autocast."""
    return torch.autocast(algebra_device(device).type, enabled=False)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU with instructions for it. Emulated, it is slower than float32."""
    can = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return device.type == "cpu" and bool(can.get("avx512_bf16") or can.get("amx_bf16"))


def keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, _NormBase) and module.track_running_stats


def _drops(module: nn.Module) -> bool:
    return isinstance(module, _DROPS_INSIDE) or any(n in type(module).__name__ for n in _DROP_NAMES)


class WithoutDropout(TorchFunctionMode):
    """For the dropout that a `forward` applies by hand, as most attention layers do."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _DROP_FUNCTIONS:
            kwargs = kwargs | {"training": False}
        elif func is F.scaled_dot_product_attention:
            if args[4:]:
                args = *args[:4], 0.0, *args[5:]
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)


@contextmanager
def repeatable(model: nn.Module) -> Iterator[None]:
    """Run BatchNorm and dropout modules as in evaluation, and put changed buffers back after."""
    with ExitStack() as undo:

        def change(module: nn.Module, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for module in model.modules():
            if keeps_statistics(module) or _drops(module):
                change(module, "training", False)
            elif isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation
                change(module, "training", True)
                change(module, "dropout", 0.0)
            for name, buffer in module.named_buffers(recurse=False):
                undo.callback(_restore, module, name, buffer.clone())
        yield


@contextmanager
def training_repeatably(model: nn.Module) -> Iterator[None]:
    """Training mode for a model in evaluation mode, except in its BatchNorm and dropout."""
    for module in model.modules():
        module.training = not (keeps_statistics(module) or _drops(module))
    try:
        yield
    finally:
        model.eval()


@torch.no_grad()
def _restore(module: nn.Module, name: str, saved: torch.Tensor) -> None:
    buffer = getattr(module, name)
    if buffer.shape == saved.shape and not torch.equal(buffer.to_dense(), saved.to_dense()):
        buffer.copy_(saved)

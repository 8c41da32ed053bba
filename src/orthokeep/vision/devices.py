"""Where and how the work runs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from orthokeep.core.modes import full_precision, has_bfloat16
from orthokeep.errors import InputError, warn


def choose_device(name: str | None) -> torch.device:
    """The named device, or else CUDA where it works."""
    wanted = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=wanted).add(1).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        if name:
            raise InputError(f"device {name!r} is not available: {cause}") from error
        warn(f"using the CPU, since CUDA does not work: {cause}")
        return torch.device("cpu")


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(device))


class DepthwiseInFloat32(TorchFunctionMode):
    """Within `mixed_precision`. In bfloat16, their backward pass is up to thirty times slower."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        depthwise = func is F.conv2d and len(args) == 7 and args[6] > 1
        if not (depthwise and args[0].dtype == torch.bfloat16 and args[1].requires_grad):
            return func(*args, **kwargs or {})
        with full_precision(args[0].device):
            return func(args[0].float(), *args[1:]).bfloat16()

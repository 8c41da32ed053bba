"""Where and how the work runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orthokeep.core.modes import has_bfloat16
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


def fast_arithmetic(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(device))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fix torch's random numbers for a block, and give the caller's back afterwards.

    Asking for a card's numbers would start CUDA, which may be there and not work.
    """
    cards = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with torch.random.fork_rng(devices=range(cards)):
        torch.manual_seed(seed)
        yield

"""Where and how the work runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from orthokeep.core.modes import has_bfloat16
from orthokeep.errors import InputError


def choose_device(name: str | None) -> torch.device:
    """The named device, or CUDA where there is one. Making a memory needs float64 there."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device {name!r} is not available: {cause}") from error


def fast_arithmetic(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16(device))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fix torch's random numbers for a block, and give the caller's back afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield

"""The state of torch, for code that must also run where torch is missing.

Each of these does nothing until a PyTorch model has been opened, which is what imports torch.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fix torch's random numbers for a block, and give the caller's back afterwards.

    Asking for a card's numbers would start CUDA, which may be there and not work.
    """
    if not (torch := sys.modules.get("torch")):
        yield
        return
    cards = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with torch.random.fork_rng(devices=range(cards)):
        torch.manual_seed(seed)
        yield


@contextmanager
def inference() -> Iterator[None]:
    """In full precision, and without gradients."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield

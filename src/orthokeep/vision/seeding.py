"""Random numbers. Only torch's have a state that outlives a call."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Fix torch's random numbers for a block, and give the caller's back afterwards.

    It does nothing until a PyTorch model has been opened, which is what imports torch.
    Asking for a card's numbers would start CUDA, which may be there and not work.
    """
    if not (torch := sys.modules.get("torch")):
        yield
        return
    cards = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with torch.random.fork_rng(devices=range(cards)):
        torch.manual_seed(seed)
        yield

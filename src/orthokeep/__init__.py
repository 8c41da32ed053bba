"""Teach a trained PyTorch model something new without it forgetting.

    memory = orthokeep.remember(model, old_loader, loss)
    optimizer = orthokeep.protect(optimizer, model, memory)

Names load on first use, so importing the package does not import torch.
"""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.errors import ForgettingError, InputError
    from orthokeep.memory.memory import Memory, load
    from orthokeep.memory.summing import merge
    from orthokeep.metrics import accuracy_matrix, forgetting, plasticity, stability
    from orthokeep.protection import protect, unprotect
    from orthokeep.remembering import remember

__all__ = [
    "ForgettingError",
    "InputError",
    "Memory",
    "accuracy_matrix",
    "forgetting",
    "load",
    "merge",
    "plasticity",
    "protect",
    "remember",
    "stability",
    "unprotect",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "errors": ["ForgettingError", "InputError"],
        "memory.memory": ["Memory", "load"],
        "memory.summing": ["merge"],
        "metrics": ["accuracy_matrix", "forgetting", "plasticity", "stability"],
        "protection": ["protect", "unprotect"],
        "remembering": ["remember"],
    },
)

"""Teach a trained PyTorch model something new without it forgetting.

    memory = orthokeep.remember(model, old_loader)
    optimizer = orthokeep.protect(optimizer, model, memory)

Names load on first use, so importing the package does not import torch.
"""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.core.memory.memory import Memory, load
    from orthokeep.core.memory.summing import merge
    from orthokeep.core.metrics import accuracy_matrix, forgetting, plasticity, stability
    from orthokeep.core.protect import protect, unprotect
    from orthokeep.core.remember import remember
    from orthokeep.core.signed import signed_sum
    from orthokeep.errors import ForgettingError, InputError
    from orthokeep.io.files import text_encoding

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
    "signed_sum",
    "stability",
    "text_encoding",
    "unprotect",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "errors": ["ForgettingError", "InputError"],
        "io.files": ["text_encoding"],
        "core.memory.memory": ["Memory", "load"],
        "core.memory.summing": ["merge"],
        "core.metrics": ["accuracy_matrix", "forgetting", "plasticity", "stability"],
        "core.protect": ["protect", "unprotect"],
        "core.remember": ["remember"],
        "core.signed": ["signed_sum"],
    },
)

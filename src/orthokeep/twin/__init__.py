"""The Artificial Neural Twin: each machine's node fuses readings and moves set-points."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.twin.messages import Reading, Sample, Status
    from orthokeep.twin.transport.local import Twin
    from orthokeep.twin.transport.server import serve

__all__ = ["Reading", "Sample", "Status", "Twin", "serve"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "transport.local": ["Twin"],
        "messages": ["Reading", "Sample", "Status"],
        "transport.server": ["serve"],
    },
)

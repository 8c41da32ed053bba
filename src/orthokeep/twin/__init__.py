"""The Artificial Neural Twin: each machine's node fuses readings and moves set-points."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.twin.control.writing import hand_back
    from orthokeep.twin.fit.fit import fit_twin
    from orthokeep.twin.messages import Reading, Sample, Status
    from orthokeep.twin.run.live import run_live
    from orthokeep.twin.run.run import run_twin
    from orthokeep.twin.transport.local import Twin
    from orthokeep.twin.transport.server import serve

__all__ = [
    "Reading",
    "Sample",
    "Status",
    "Twin",
    "fit_twin",
    "hand_back",
    "run_live",
    "run_twin",
    "serve",
]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "control.writing": ["hand_back"],
        "fit.fit": ["fit_twin"],
        "run.live": ["run_live"],
        "run.run": ["run_twin"],
        "transport.local": ["Twin"],
        "messages": ["Reading", "Sample", "Status"],
        "transport.server": ["serve"],
    },
)

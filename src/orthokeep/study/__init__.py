"""Whole runs with a report: the demo, and a comparison of methods. The twin's runs are here too."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.study.comparison.compare import compare
    from orthokeep.study.demonstration.demo import demo
    from orthokeep.study.demonstration.line import twin_demo
    from orthokeep.twin import fit_twin, run_live, run_twin

__all__ = ["compare", "demo", "fit_twin", "run_live", "run_twin", "twin_demo"]

__getattr__, __dir__ = lazy_names(
    "orthokeep",
    {
        "study.comparison.compare": ["compare"],
        "study.demonstration.demo": ["demo"],
        "study.demonstration.line": ["twin_demo"],
        "twin": ["fit_twin", "run_live", "run_twin"],
    },
)

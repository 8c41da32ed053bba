"""Whole runs with a report: the demo, a comparison of methods, and a twin at work."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.study.comparison.compare import compare
    from orthokeep.study.demonstration.demo import demo
    from orthokeep.study.twin_fit.fit import fit_twin
    from orthokeep.study.twin_run.live import run_live
    from orthokeep.study.twin_run.run import run_twin

__all__ = ["compare", "demo", "fit_twin", "run_live", "run_twin"]

__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "comparison.compare": ["compare"],
        "demonstration.demo": ["demo"],
        "twin_fit.fit": ["fit_twin"],
        "twin_run.live": ["run_live"],
        "twin_run.run": ["run_twin"],
    },
)

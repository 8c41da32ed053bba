"""Whole runs with a report: the demo, a comparison of methods, and a twin at work."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.study.comparison import compare
    from orthokeep.study.demonstration import demo
    from orthokeep.study.operating import run_twin

__all__ = ["compare", "demo", "run_twin"]

__getattr__, __dir__ = lazy_names(
    __name__, {"comparison": ["compare"], "demonstration": ["demo"], "operating": ["run_twin"]}
)

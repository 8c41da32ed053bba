"""Comparing ways to learn a new class, and the report that shows the outcome."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.study.comparison import compare
    from orthokeep.study.demonstration import demo

__all__ = ["compare", "demo"]

__getattr__, __dir__ = lazy_names(__name__, {"comparison": ["compare"], "demonstration": ["demo"]})

"""The operator's page: notice what is new, tick look-alikes, learn, and accept or undo."""

from typing import TYPE_CHECKING

from orthokeep.lazy import lazy_names

if TYPE_CHECKING:
    from orthokeep.page.server import export_answers, serve

__all__ = ["export_answers", "serve"]

__getattr__, __dir__ = lazy_names(__name__, {"server": ["export_answers", "serve"]})

"""Per-sample gradients, as factors. Each kind of layer has its rules in a file of its own."""

from orthokeep.capture import attention, conv, embedding, linear, norm  # noqa: F401  (they register)
from orthokeep.capture.backward import Backward
from orthokeep.capture.grouping import Grouping
from orthokeep.capture.thinning import Thinner
from orthokeep.capture.tracer import Tracer

__all__ = ["Backward", "Grouping", "Thinner", "Tracer"]
